"""The registry of attacks, and building attacks from specs."""

import pytest
from helpers import run_test_study

import advtransfer as at
from advtransfer.attacks import Attack, Erosion, Function
from advtransfer.attacks.recipes import find_recipe, list_recipes, register_attack


def test_list_command_starts_with_auto_and_includes_aliases(run_cli):
    status, output = run_cli("list", "attacks")
    names = [line.split()[0] for line in output.splitlines()]
    assert status == 0 and names[0] == "auto"
    assert {"mi-fgsm", "mim", "mgaa-no-meta-test"} <= set(names)


@pytest.mark.parametrize("name", ["mim", "m-igsm", "MI_FGSM"])
def test_alias_and_alternative_spelling_build_same_method(name):
    assert at.attack(name).method == at.attack("mi-fgsm").method


@pytest.mark.parametrize(("name", "aliases"), [("fgsm", ()), ("bim", ()), ("new-attack", ("pgd",))])
def test_register_attack_rejects_duplicate_name_or_alias(name, aliases):
    with pytest.raises(ValueError, match="already registered"):
        register_attack(name, description="", aliases=aliases)(lambda: Attack())
    assert find_recipe("new-attack") is None


@pytest.mark.parametrize(("default_base", "build"), [("fgsm", lambda: Attack()), (None, lambda base: base)])
def test_register_attack_requires_default_base_exactly_for_wrappers(default_base, build):
    with pytest.raises(ValueError, match="default_base"):
        register_attack("new-attack", description="", default_base=default_base)(build)


def test_single_step_recipes_declare_no_schedule_settings():
    single_step_names = {recipe.name for recipe in list_recipes() if at.attack(recipe.name).steps == 1}
    expected_names = single_step_names | {"square"}  # its step count is its setting `queries`
    assert {recipe.name for recipe in list_recipes() if recipe.schedule_settings == ()} == expected_names


def test_user_callable_is_classified_by_signature():
    def build_wrapper(base, repeats=1):
        return base.replace(steps=repeats * base.steps)

    def add_offset(model, images, labels, eps, offset=0.0):
        return images + offset

    wrapper = at.attack(build_wrapper, repeats="2", kernel_size=5)
    assert (wrapper.steps, wrapper.method) == (20, at.attack("ti-dim:kernel_size=5").method)
    assert at.attack(add_offset, offset="2/255").method == Function(function=add_offset, settings={"offset": 2 / 255})
    with pytest.raises(at.InputError, match="must return an Attack, got int"):
        at.attack(lambda: 1)


@pytest.mark.parametrize(
    ("eps", "message"),
    [(16, "16/255"), (1, "1/255"), (-0.1, "-0.1"), (float("nan"), "finite"), (0.001, "8-bit level")],
)
def test_attack_rejects_invalid_eps(eps, message):
    with pytest.raises(ValueError, match=message) as error:
        at.attack("fgsm", eps=eps)
    assert isinstance(error.value, at.InputError)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("mi-fgms", "Did you mean 'mi-fgsm'"),
        ("vr-igsm:sample=3", "Did you mean 'samples'"),
        ("fgsm:steps=3", "steps"),
        ("mgaa:steps=3", "steps"),
        ("svre:base=fgsm,steps=3", "steps"),
        ("i-fgsm:steps=0", "greater than 0"),
        ("i-fgsm:step_size=2", "2/255"),
        ("vr-fgsm:sigma=15", "15/255"),
        ("tim:kernel_size=4", "even"),
        ("i-fgsm:eps=0.1", "--eps"),
        ("i-fgsm:steps=2,steps=3", "twice"),
        ("noise:loss=logit", "no gradient"),
        ("mgaa:base=dim(steps=3)", "unused"),
    ],
)
def test_attack_rejects_invalid_spec(spec, message):
    with pytest.raises(at.InputError, match=message):
        at.attack(spec)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("linbp:edits=smooth-backward", "both replace the derivative of ReLUs"),
        ("pna:edits=trim-tokens", "both replace the derivative of attention"),
        ("fia:views=resize-ladder", "no logits to fuse"),
        ("fia:loss=margin", "already uses the feature loss 'feature-importance'"),
        ("pgn:estimator=relevance", "already uses estimator='two-point'"),
        ("noise:edits=erosion", "computes no gradient"),
        ("fgsm:estimator=variance-tuning(centre=look-ahead)", "requires momentum"),
        ("mgaa:base=svre", "MGAA cannot wrap SVRE"),
        ("cwa:base=noise", "requires a base that takes plain gradient steps"),
        ("gra:updates=damping", "same state keys"),
    ],
)
def test_study_rejects_incompatible_parts_before_loading_models(project, spec, message):
    with pytest.raises(at.InputError, match=message):
        run_test_study(attacks=spec, surrogates="missing.yaml+absent.yaml")


PART_TREE_STUDY = """
images: photos
limit: 2
surrogate: a.yaml+b.yaml
victim: c.yaml
attacks:
  - name: tree
    steps: 2
    method:
      part: meta-gradient
      base:
        part: ascent
        views: {part: block-shuffle, samples: 2}
        edits: erosion
        update: [normalize, momentum, steepest]
"""


def test_part_tree_spec_and_python_arguments_give_same_images(project, run_cli):
    def read_examples(run_directory):
        return [path.read_bytes() for path in sorted(project.glob(f"{run_directory}/examples/**/*.png"))]

    (project / "study.yaml").write_text(PART_TREE_STUDY)
    assert run_cli("run", "study.yaml", "--out", "tree")[0] == 0
    spec = "mgaa:base=bsr,samples=2,tasks=2,edits=erosion"
    assert run_cli("run", "study.yaml", "--attack", spec, "--out", "spec")[0] == 0
    attack = at.attack("mgaa", base=at.attack("bsr", samples=2), tasks=2, edits=Erosion())
    run_test_study("python", attacks=attack, surrogates="a.yaml+b.yaml", limit=2, eps="16/255")
    assert len(read_examples("tree")) == 2
    assert read_examples("tree") == read_examples("spec") == read_examples("python")
