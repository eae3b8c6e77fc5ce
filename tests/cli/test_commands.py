"""The command line: options, output and exit status."""

import html
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from helpers import read_run_outputs, run_command, run_test_study, write_modified_card

import advtransfer as at

ATTACK_OPTIONS = ["--attack", "fgsm", "--eps", "8/255"]
RUN_COMMAND = ["run", "--images", "photos", "--surrogate", "a.yaml", "--victim", "b.yaml", *ATTACK_OPTIONS]


def test_study_file_equals_options_from_any_working_directory(project, run_cli, monkeypatch):
    Path("study.yaml").write_text("images: photos\nsurrogate: a.yaml\nvictims: [b.yaml]\nattack: fgsm\neps: 1/255\n")
    status, output = run_cli(*RUN_COMMAND, "--out", "from-options")
    assert status == 0 and "Attack success rate" in output and "L-inf 8/255" in output and "b.yaml" in output
    monkeypatch.chdir(project.parent)
    assert run_cli("run", "project/study.yaml", "--eps", "8/255", "--out", "from-file")[0] == 0
    assert read_run_outputs("from-file") == read_run_outputs("project/from-options")


def test_absent_flags_do_not_override_study_file(project, run_cli):
    Path("study.yaml").write_text("images: photos\nsurrogate: a.yaml\nattack: fgsm\ntargeted: true\n")
    assert run_cli("run", "study.yaml", "--out", "run")[0] == 0
    assert pd.read_csv("run/summary.csv")["targeted"].all()


def test_pass_budget_fits_attacks_and_names_those_left_out(project, run_cli):
    attacks = ["--attack", "mi-fgsm", "--attack", "vr-fgsm", "--attack", "sim"]
    status, output = run_cli(*RUN_COMMAND, *attacks, "--budget", 7, "--out", "run")
    assert status == 0 and "sim on a.yaml is left out" in output
    assert pd.read_csv("run/summary.csv")["passes"].tolist() == [1, 7, 7]


def test_dry_run_counts_remaining_passes_and_writes_nothing(project, run_cli):
    command = [*RUN_COMMAND, "--attack", "vr-igsm", "--dry-run", "--out", "run"]
    status, output = run_cli(*command)
    assert status == 0 and "2,424 passes to do" in output and not Path("run").exists()
    run_test_study()
    assert "2,400 passes to do" in run_cli(*command)[1]


def test_eval_adds_row_for_victim_and_defense(project, run_cli):
    run_test_study()
    assert run_cli("eval", "run", "--victim", "c.yaml", "--defense", "jpeg")[0] == 0
    assert pd.read_csv("run/summary.csv").loc[1, ["victim", "defense", "images"]].tolist() == ["c.yaml", "jpeg", 24]


def test_user_text_is_escaped_in_terminal_report_and_csv(project, run_cli):
    class_names = ["<script>alert(1)</script>", "=cmd()", "../../up", "$x_{[/b]"]
    victim = write_modified_card("b.yaml", "=1+1 <img src=x> [red] $a^{$.yaml", classes=class_names)
    surrogate = write_modified_card("a.yaml", "@a.yaml", classes=class_names)
    Path("flat/0000.png").rename("flat/ <b>..png")
    paths_before = set(project.parent.rglob("*"))
    status, output = run_cli(
        "run",
        "--images",
        "flat",
        "--surrogate",
        surrogate,
        "--victim",
        victim,
        *ATTACK_OPTIONS,
        "--embed-images",
        "--out",
        "run",
    )
    page = Path("run/report.html").read_text()
    assert status == 0 and victim in output
    assert not any(text in page for text in ("<script", "<img src=x", " <b>.<", "http://", "https://"))
    assert html.escape(class_names[0]) in page and html.escape(victim) in page
    summary = pd.read_csv("run/summary.csv")
    assert (summary["victim"][0], summary["surrogate"][0]) == ("'" + victim, "'@a.yaml")
    assert all(path.is_relative_to(project / "run") for path in set(project.parent.rglob("*")) - paths_before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--eps", "16"], "16/255"),
        (["--attack", "mgaa"], "at least two surrogates"),
        (["--attack", "mi-fgms"], "Did you mean 'mi-fgsm'"),
        (["--defense", "jpeg:qualty=3"], "Did you mean 'quality'"),
        (["--victim", "a.yaml+b.yaml"], "one model"),
        (["--images", "photoz"], "Did you mean 'photos'"),
        (["--labels", "missing.csv"], "missing.csv"),
        (["--limt", "3"], "--limit"),
        (["--limit", "0"], "limit"),
        (["--limit", "2", "--sample", "2"], "Keep one"),
        (["--skip", "24"], "leaves none"),
        (["--size", "100000"], "4096"),
        (["--norm", "l1"], "'linf' or 'l2'"),
        (["--precision", "int4"], "'bf16'"),
        (["--device", "cuda:99"], "'cuda:99'"),
        (["--shard", "3/2"], "I/N"),
        (["--label-offset", "1"], "--label-offset"),
        (["--out", "photos"], "other files"),
    ],
    ids=str,
)
def test_invalid_option_exits_with_2_before_any_work(project, run_cli, arguments, message):
    status, output = run_cli(*RUN_COMMAND, "--out", "run", *arguments)
    assert status == 2 and message in output and not list(Path().glob("run/[!.]*"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("victm: b.yaml", "Did you mean 'victim'"),
        ("attack: pgd", "set twice"),
        ("eps: [", "as YAML"),
        ("targeted:", "no value"),
    ],
)
def test_invalid_study_file_exits_with_2(project, run_cli, line, message):
    Path("study.yaml").write_text(f"images: photos\nsurrogate: a.yaml\nattack: fgsm\n{line}\n")
    status, output = run_cli("run", "study.yaml", "--out", "run")
    assert status == 2 and message in output


def test_process_reports_input_error_without_traceback(tmp_path):
    process = run_command("report", tmp_path)
    assert process.returncode == 2 and "run.json" in process.stderr and "Traceback" not in process.stderr
    assert not list(tmp_path.iterdir())


def test_verbose_logs_fallback_and_default_leaves_stderr_empty(project):
    # `view` needs a contiguous tensor, so the channels-last variants fail.
    with Path("nets.py").open("a") as file:
        file.write("\nSmall.forward = lambda self, x: nn.Sequential.forward(self, x.view(len(x), -1).view_as(x))\n")
    quiet, verbose = run_command(*RUN_COMMAND, "--out", "run"), run_command("--verbose", *RUN_COMMAND, "--out", "run")
    assert (quiet.returncode, quiet.stderr) == (0, "")
    assert "a.yaml" in verbose.stderr and "channels-last" in verbose.stderr


def test_report_command_does_not_import_torch(project):
    run_test_study()
    command = [sys.executable, "-X", "importtime", "-m", "advtransfer", "report", "run"]
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in import_log.splitlines()}
    assert "pandas" in modules and "torch" not in modules


def test_audit_stays_function_after_its_package_is_imported():
    code = "import advtransfer.audit.audit_config, advtransfer as at; assert callable(at.audit)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("kind", "build"), [("attacks", at.attack), ("defenses", at.defense)])
def test_every_listed_name_builds(run_cli, kind, build):
    status, output = run_cli("list", kind)
    parts = [build(line.split()[0]) for line in output.splitlines()]
    assert status == 0 and len(parts) > 5


@pytest.mark.parametrize("line", ["victim: card.yaml", "attack: received.py:build", "defense: received.py:build"])
def test_python_file_is_named_on_stdout_before_it_runs(project, run_cli, line):
    Path("received.py").write_text("print('executed')\nraise SystemExit(0)\n")
    Path("card.yaml").write_text("architecture: received.py:build\n")
    Path("study.yaml").write_text(f"images: photos\nsurrogate: a.yaml\n{line}\n")
    output = run_cli("run", "study.yaml", "--dry-run")[1]
    assert output.endswith(f"Importing Python file {project / 'received.py'}\nexecuted\n")
