"""A run directory never returns the results of an earlier version of the user's code."""

import sys
import types
from pathlib import Path

import pytest
from helpers import read_file_versions, read_results, run_command, run_test_study

import advtransfer as at

PLUGIN = """
from advtransfer.attacks import View
{module_import}

class Scale(View):
    def apply(self, rows, copy, draws):
        {local_import}
        return rows * {expression}
"""
IMPORT_FORMS = {
    "module": ("helper.py", "import helper", "", "helper.FACTOR"),
    "name": ("helper.py", "from helper import FACTOR", "", "FACTOR"),
    "in function": ("helper.py", "", "import helper", "helper.FACTOR"),
    "namespace package": ("tools/values.py", "from tools import values", "", "values.FACTOR"),
}
ATTACK = "fgsm:views=plugin.py:Scale"


def write_plugin(form, factor, directory="."):
    helper_path, module_import, local_import, expression = IMPORT_FORMS[form]
    Path(directory, helper_path).parent.mkdir(parents=True, exist_ok=True)
    Path(directory, helper_path).write_text(f"FACTOR = {factor}\n")
    source = PLUGIN.format(module_import=module_import, local_import=local_import, expression=expression)
    Path(directory, "plugin.py").write_text(source)


def test_command_refuses_edited_helper_and_resumes_after_revert(project):
    arguments = ["run", "--images", "photos", "--surrogate", "a.yaml", "--attack", ATTACK, "--out", "run"]
    write_plugin("module", 1)
    assert run_command(*arguments).returncode == 0
    write_plugin("module", 0.5)
    refused = run_command(*arguments)
    assert refused.returncode == 2 and "module helper" in refused.stderr
    write_plugin("module", 1)
    assert run_command(*arguments).returncode == 0


@pytest.mark.parametrize("form", IMPORT_FORMS)
def test_edited_helper_is_refused_and_reloaded_in_one_process(project, form):
    write_plugin(form, 1)
    run_test_study(attacks=ATTACK)
    before = read_file_versions("run")
    run_test_study(attacks=ATTACK)
    assert read_file_versions("run") == before
    write_plugin(form, 0.5)
    with pytest.raises(at.InputError, match="code"):
        run_test_study(attacks=ATTACK)
    run_test_study("new", attacks=ATTACK)
    assert not read_results("new")["confidence"].equals(read_results()["confidence"])


def test_plugins_import_their_own_helper_of_same_name(project):
    for directory, factor in (("first", 1), ("second", 0.5)):
        write_plugin("module", factor, directory)
        run_test_study(f"run-{directory}", attacks=f"fgsm:views={directory}/plugin.py:Scale")
    assert not read_results("run-first")["confidence"].equals(read_results("run-second")["confidence"])


@pytest.fixture
def prompt_namespace(monkeypatch):
    """The namespace of an interactive session: a module without a file."""
    module = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", module)
    return vars(module)


CELL = """
import advtransfer as at
from advtransfer.attacks import View

settings = {"factor": 1}

def scale(rows, offset=0):
    return rows * settings["factor"] + offset

class Scale(View):
    power: int = 1

    def apply(self, rows, copy, draws):
        return scale(rows) ** self.power * 1

def make_function(fraction):
    def shift(model, images, labels, eps):
        return images + fraction * eps
    return shift

attacks = [at.attack("fgsm", views=Scale()), make_function(1)]
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [("power * 1", "power * 2"), ("offset=0", "offset=0.1"), ('"factor": 1', '"factor": 2'), ("n(1)", "n(0.5)")],
    ids=["method", "default of a helper", "global", "closure"],
)
def test_code_redefined_at_prompt_is_refused(project, prompt_namespace, old, new):
    for padding in ("", "\n\n"):  # running the same cell again resumes
        exec(padding + CELL, prompt_namespace)
        run_test_study(attacks=prompt_namespace["attacks"])
    exec(CELL.replace(old, new), prompt_namespace)
    with pytest.raises(at.InputError, match="code"):
        run_test_study(attacks=prompt_namespace["attacks"])


def test_surrogate_with_edited_backward_pass_is_refused(project):
    run_test_study()
    with Path("nets.py").open("a") as file:
        file.write("\nSmall.forward = lambda self, x: nn.Sequential.forward(self, 2 * x.detach() - x)\n")
    with pytest.raises(at.InputError, match="gradient"):
        run_test_study()
