"""Fits an attack to a maximum number of passes per image."""

import math
import re
from typing import Protocol, Self

from advtransfer.attacks.attack import Attack
from advtransfer.attacks.methods import Ascent
from advtransfer.core.errors import InputError
from advtransfer.core.parts import Part
from advtransfer.core.sizes import MAX_COUNT, PASSES_PER_QUERY

# A key with an integer value in an attack's label, at any depth: "sgm:views=gaussian-noise(samples=5)".
_COUNT_SETTING_PATTERN = re.compile(r"([\w-]+)\s*=\s*(\d+)(?:\.0*)?(?![\w./])")


class _Scalable(Protocol):
    """A view or an estimator: a part that multiplies the passes per step by a factor."""

    @property
    def pass_factor(self) -> int: ...

    def with_pass_factor(self, max_factor: int) -> Self: ...


def fit_to_pass_budget(attack: Attack, budget: int, model_count: int) -> Attack | None:
    """Return a variant of `attack` that costs at most `budget` passes per image, or None if there is none.

    An attack with several views or gradient calls per step keeps its step count and changes those. An attack
    whose loss has setup passes keeps its step count too, and changes the setup. Other attacks change the step count.
    A setting that the attack's label states never changes. If the cost is unknown, `budget` is enforced at run time.
    An attack that takes score queries and no passes is charged `PASSES_PER_QUERY` per query and surrogate.
    """
    if budget > MAX_COUNT:
        raise InputError(f"The pass budget must be at most {MAX_COUNT}, got {budget}.")
    total_passes = attack.count_passes(model_count)
    if total_passes is None:
        return attack.replace(max_passes=budget)
    if total_passes == 0:
        return _fit_queries(attack, int(budget / PASSES_PER_QUERY) // model_count) if attack.count_queries() else attack
    fitted = _rescale_attack(attack, total_passes, budget, model_count)
    if _changes_explicit_count(attack, fitted):
        fitted = attack
    elif re.search(r"\bstep[_-]size\s*=", attack.name):
        fitted = fitted.replace(step_size=attack.step_size)
    return fitted if (fitted.count_passes(model_count) or 0) <= budget else None


def _fit_queries(attack: Attack, max_query_count: int) -> Attack | None:
    """Return `attack` with the step count that takes `max_query_count` queries, or None if it cannot stay within it."""
    step_count = attack.steps * max_query_count // attack.count_queries()
    fitted = attack.with_steps(min(max(step_count, attack.method.min_steps), MAX_COUNT))
    if _changes_explicit_count(attack, fitted):
        fitted = attack
    return fitted if fitted.count_queries() <= max_query_count else None


def _changes_explicit_count(attack: Attack, fitted: Attack) -> bool:
    """Return whether `fitted` differs from `attack` in a count that the label of `attack` states."""
    fields, fitted_fields = _list_fields(attack), _list_fields(fitted)
    changed_counts = [
        (name, value) for name, value in fields if fields.count((name, value)) > fitted_fields.count((name, value))
    ]
    field_names = {name for name, _ in fields}
    for written_key, count in _COUNT_SETTING_PATTERN.findall(attack.name):
        key = "steps" if written_key == "tasks" else written_key.replace("-", "_")
        # A recipe may rename a part's field, as `partners` of Admix does. Such a key is matched by its value alone.
        if any(value == int(count) and (key == name or key not in field_names) for name, value in changed_counts):
            return True
    return False


def _list_fields(attack: Attack) -> list[tuple[str, float]]:
    """Return the name and the value of each numeric setting of `attack` and its parts."""
    parts = [part for part in attack.iter_parts() if isinstance(part, Part)]
    return [(name, value) for part in parts for name, value in part if isinstance(value, int | float)]


def _rescale_attack(attack: Attack, total_passes: int, budget: int, model_count: int) -> Attack:
    """Return the variant of `attack`, which costs `total_passes`, that is nearest to `budget`. It may exceed it."""
    ascent = attack.method.find_ascent() or Ascent()
    pass_factor = math.prod(part.pass_factor for part in _list_scalable_parts(ascent))
    setup_passes = attack.method.count_setup_passes(model_count)
    loop_passes = total_passes - setup_passes

    fitted = attack
    if ascent.loss.setup_pass_count:
        setup_budget = budget * setup_passes // total_passes if pass_factor > 1 else budget - loop_passes
        loss = ascent.loss.with_passes(setup_budget // model_count)
        fitted = fitted.replace(method=fitted.method.map_ascent(lambda step: step.replace(loss=loss)))
    if pass_factor > 1:
        loop_budget = budget - fitted.method.count_setup_passes(model_count)
        max_factor = max(loop_budget // (loop_passes // pass_factor), 1)
        fitted = fitted.replace(method=fitted.method.map_ascent(lambda step: _rescale_parts(step, max_factor)))
    elif attack.steps > 1 and not setup_passes:  # with more steps, FGSM would be a different attack
        fitted = attack.with_steps(max(budget // (total_passes // attack.steps), attack.method.min_steps))
    return fitted


def _list_scalable_parts(ascent: Ascent) -> list[_Scalable]:
    return [*ascent.views, ascent.estimator]


def _rescale_parts(ascent: Ascent, max_factor: int) -> Ascent:
    """Scale the pass factors in `ascent` by a common ratio, such that their product is at most `max_factor`."""
    parts = _list_scalable_parts(ascent)
    factors = [part.pass_factor for part in parts]
    remaining_factor = math.prod(factors)
    # Small factors go first, so that the larger ones absorb their rounding error.
    indices = sorted((index for index, factor in enumerate(factors) if factor > 1), key=lambda index: factors[index])
    for rank, index in enumerate(indices):
        ratio = (max_factor / remaining_factor) ** (1 / (len(indices) - rank))
        scaled_factor = int(factors[index] * ratio + 1e-9)
        parts[index] = parts[index].with_pass_factor(max(min(scaled_factor, max_factor), 1))
        max_factor //= parts[index].pass_factor
        remaining_factor //= factors[index]
    return ascent.replace(views=tuple(parts[:-1]), estimator=parts[-1])
