"""Seeded fuzzing of spec strings: any input gives a result or an `InputError`."""

import random
import re
from pathlib import Path

import pytest
from helpers import DEFENSES

import advtransfer as at
from advtransfer.core.specs import expand_sweep, parse_spec

CASE_COUNT = 3000
ATTACK_SPECS = (Path(__file__).parents[1] / "golden/attack_specs.txt").read_text().splitlines()
DEFENSE_SPECS = [
    *(f"{name}:{key}=2" for name in DEFENSES for key in type(at.defense(name)).model_fields),
    *DEFENSES,
]
SYNTAX_TOKENS = [*":,=()[]|/-+. \n\0\\", "[]", "x.py:f", "\0.py:f", "~x/y.py:f", "x" * 300 + ".py:f", "攻"]
VALUE_TOKENS = ["0", "-1", "1.5", "1e400", "1e-400", "nan", "inf", "1/0", "eps/0", "eps", "9" * 30, "true", "none"]


def mutate_spec(spec, vocabulary, rng):
    """Insert, replace or delete up to three tokens of `spec`, or append settings."""
    tokens = re.findall(r"[\w.-]+|.", spec)
    for _ in range(rng.randint(1, 3)):
        token = rng.choice(rng.choice([SYNTAX_TOKENS, VALUE_TOKENS, vocabulary]))
        if rng.random() < 0.4:
            keys = re.findall(r"(\w+)=", rng.choice([spec, "steps=,step_size=,eps=,base=,views=,update=,loss="]))
            tokens += ["," if ":" in tokens else ":", rng.choice(keys or vocabulary), "=", token]
        else:
            index = rng.randrange(len(tokens) + 1)
            tokens[index : index + rng.randint(0, 1)] = rng.choice([[token], [token], []])
    return "".join(tokens)


@pytest.mark.parametrize(
    ("function", "specs"),
    [(parse_spec, ATTACK_SPECS), (expand_sweep, ATTACK_SPECS), (at.attack, ATTACK_SPECS), (at.defense, DEFENSE_SPECS)],
    ids=["parse_spec", "expand_sweep", "attack", "defense"],
)
def test_mutated_specs_raise_only_input_error(function, specs):
    rng = random.Random(0)
    vocabulary = sorted(set(re.findall(r"[\w.-]+", " ".join(specs))))
    accepted_count, failures = 0, {}
    for _ in range(CASE_COUNT):
        spec = mutate_spec(rng.choice(specs), vocabulary, rng)
        try:
            function(spec)
            accepted_count += 1
        except at.InputError:
            pass
        except Exception as error:
            failures[spec] = repr(error)
    assert not failures
    assert accepted_count > CASE_COUNT // 100


@pytest.mark.parametrize("spec", ["mgaa:base=" * 3000 + "fgsm", "mgaa(base=" * 3000 + "fgsm" + ")" * 3000], ids=len)
def test_deeply_nested_spec_is_refused(spec):
    with pytest.raises(at.InputError, match="limit of 64 settings"):
        at.attack(spec)


def test_large_sweep_is_refused():
    with pytest.raises(at.InputError, match="limit of 10,000 combinations"):
        expand_sweep("pgd:" + ",".join(f"a{index}=1|2" for index in range(40)))
