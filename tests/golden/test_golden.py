"""Pins what released versions wrote: attack configs, pixels, and the keys of every stored file.

These tests use documented names only, so a refactoring never has to edit them. The expected values come from
release 0.4.0. To add a case, run this file as a script, which keeps the existing values.
"""

import contextlib
import json
import tempfile
import zipfile
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from PIL import Image
from safetensors.numpy import load_file
from torch import nn

import advtransfer as at

DIRECTORY = Path(__file__).parent
SPECS = (DIRECTORY / "attack_specs.txt").read_text().split()
ATTACK_NAMES = list(dict.fromkeys(spec.partition(":")[0] for spec in SPECS))
DEFENSES = ["jpeg", "bit-depth", "rotate", "gaussian-noise", "gaussian-blur", "resize-pad", "nips-r3"]
DEFENSES += ["smoothing:samples=12"]
MEASURES = ["gradient-cosine:samples=[1,2]", "perturbation-cosine", "boundary-map:samples=2,points=3", "capacity"]
MEASURES += ["least-perturbation"]
LABELS, TARGETS = [0, 1, 2], [3, 0, 1]
# `auto` has other steps for images above 64 pixels, and for targets.
PIXEL_CASES = [(spec, variant, 12) for spec in SPECS for variant in ("linf", "targeted l2")]
PIXEL_CASES += [("auto:steps=4", variant, 66) for variant in ("linf", "targeted l2")]

# The white-box attack of a 0.4.0 audit, which a new audit does not write.
REPLACED_AUDIT_SET = "pgd-through-resize-pad"

# The settings that write out the recipes of release 0.4.0, where their defaults have changed since.
EARLIER_SETTINGS = {
    "dim": "probability=0.7",
    "logit": "normalize=true",
    "sia": "all_transforms=false",
    "ssa": "straight_through=false",
    "ti-dim": "kernel_size=7",
    "tim": "kernel_size=7",
}


class Network(nn.Module):
    """Has max-pooling, residual blocks with ReLUs, and attention, so that every edit applies."""

    def __init__(self, seed):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.MaxPool2d(2))
        self.blocks = nn.ModuleList(nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU(), nn.Conv2d(8, 8, 1)) for _ in range(2))
        self.qkv, self.classifier = nn.Linear(8, 24), nn.Linear(8, 4)
        generator = np.random.RandomState(seed)
        for parameter in self.parameters():
            parameter.data = torch.tensor(generator.uniform(-0.4, 0.4, parameter.shape), dtype=torch.float32)

    def forward(self, images):
        features = self.stem(4 * images - 2)
        for block in self.blocks:
            features = features + block(features)
        tokens = features.flatten(2).mT
        tokens = tokens + nn.functional.scaled_dot_product_attention(*self.qkv(tokens)[:, None].chunk(3, -1))[:, 0]
        return self.classifier(tokens.mean(1))


def make_models():
    return [at.Model(Network(seed).eval(), name=f"network-{seed}") for seed in range(3)]


def make_images(side=12, image_count=3):
    return torch.tensor(np.random.RandomState(0).randint(256, size=(image_count, 3, side, side))).double() / 255


def write_images(directory):
    for index, image in enumerate(make_images(image_count=8)):
        path = Path(directory, str(index % 4), f"{index}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 255).round().byte().permute(1, 2, 0).numpy()).save(path)


def build_earlier_attack(spec, **threat):
    """Return the attack that `spec` gave in release 0.4.0, under the label `spec`."""
    name, separator, _ = spec.partition(":")
    earlier_spec = f"{spec}{',' if separator else ':'}{EARLIER_SETTINGS[name]}" if name in EARLIER_SETTINGS else spec
    return at.attack(earlier_spec, **threat).replace(name=spec)


def compute_config(spec):
    return json.loads(json.dumps(build_earlier_attack(spec).to_config()))


def compute_perturbation(spec, variant, side):
    """Return the change in 8-bit levels from an attack in float64."""
    images, is_targeted = make_images(side), variant != "linf"
    attack = build_earlier_attack(spec, **{"eps": 0.5, "norm": "l2"} if is_targeted else {"eps": 8 / 255})
    adversarial = attack(make_models(), images, LABELS, targets=TARGETS if is_targeted else None, seed=7, device="cpu")
    return ((adversarial - images) * 255).round().numpy().astype(np.int8)


def compute_victim_inputs(defense):
    """Return the images that `defense` passes to its victim."""
    network, images, inputs = Network(0), make_images().float(), []
    network.register_forward_pre_hook(lambda module, arguments: inputs.append(arguments[0].clone()))
    at.evaluate(network, images, images, LABELS, defense=defense, device="cpu")
    return torch.stack([batch for batch in inputs if len(batch) == len(images)]).numpy()


def list_key_paths(value, prefix=""):
    if isinstance(value, dict):
        return {path for key, item in value.items() for path in list_key_paths(item, f"{prefix}/{key}")} | {prefix}
    if isinstance(value, list):
        return {path for item in value for path in list_key_paths(item, prefix)} | {prefix}
    return {prefix}


def list_stored_keys(path):
    match path.suffix:
        case ".json" | ".yaml":
            return list_key_paths(yaml.safe_load(path.read_text()))
        case ".parquet":
            return {f"{name}: {dtype}" for name, dtype in pd.read_parquet(path).dtypes.items()}
        case ".csv":
            return set(pd.read_csv(path).columns)
        case ".pt":
            return list_key_paths(torch.load(path))
    return set()


@cache
def compute_stored_values():
    """Run each command that stores files. Return the keys of the files, and values that depend on stored names."""
    first, second, third = make_models()
    common = {"images": "photos", "check": False, "precision": "fp32", "eps": "4/255", "limit": 4, "unit_size": 4}
    attacks = [build_earlier_attack(name) for name in ATTACK_NAMES]
    studies = {
        "measured": {"attacks": ["fgsm", "pgd"], "measures": MEASURES, "defenses": ["none", "jpeg"]},
        "targeted": {"attacks": "fgsm", "targeted": True, "limit": None, "sample": 4, "seeds": 3},
        "budgeted": {"attacks": attacks, "budgets": 60, "limit": 1, "surrogates": [[first, second]]},
    }
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        write_images("photos")
        for name, settings in studies.items():
            study = at.Study(**common | {"surrogates": first, "victims": third} | settings)
            at.run_study(study, f"out/{name}", device="cpu")
        at.write_report("out/measured", export=True)
        audit_settings = {"surrogates": [first], "defense": "resize-pad", "budget": 2, "eps": "4/255", "limit": 4}
        at.audit(third, "photos", "out/audit", check=False, precision="fp32", device="cpu", **audit_settings)
        at.train("fnn0", "photos", "out/trained", epochs=3, batch_size=4, recipe="gaussian-noise", device="cpu")
        files = [path for path in Path("out").rglob("*.*") if path.is_file() and path.suffix != ".lock"]
        keys = {path.as_posix(): sorted(list_stored_keys(path)) for path in files if "budgeted" not in path.parts}
        manifests = [json.loads(Path("out", name, "run.json").read_text()) for name in ("budgeted", "audit")]
        values = {
            "set configs": {key: entry["config"] for manifest in manifests for key, entry in manifest["sets"].items()},
            "drawn targets": pd.read_parquet("out/targeted/results.parquet")[["id", "target"]].values.tolist(),
        }
        return keys, values, load_file("out/trained/model.safetensors")["1.weight"]


def select_keys(value, template):
    """Return the JSON `value` without the keys, at any depth, that `template` lacks."""
    if isinstance(template, dict):
        return {key: select_keys(value[key], item) for key, item in template.items()}
    if isinstance(template, list):
        return [select_keys(*items) for items in zip(value, template, strict=True)]
    return value


@cache
def read_expected_values():
    return json.loads((DIRECTORY / "expected.json").read_text())


@cache
def read_expected_arrays():
    return dict(np.load(DIRECTORY / "expected.npz"))


@pytest.mark.parametrize("spec", dict.fromkeys(ATTACK_NAMES + SPECS))
def test_attack_config_is_unchanged(spec):
    assert compute_config(spec) == read_expected_values()[f"config {spec}"]


@pytest.mark.parametrize("case", PIXEL_CASES, ids=str)
def test_attack_pixels_are_unchanged(case):
    np.testing.assert_array_equal(compute_perturbation(*case), read_expected_arrays()[str(case)])


@pytest.mark.parametrize("defense", DEFENSES)
def test_defense_config_and_output_are_unchanged(defense):
    assert at.defense(defense).to_config() == read_expected_values()[f"defense {defense}"]
    np.testing.assert_allclose(compute_victim_inputs(defense), read_expected_arrays()[defense], atol=1e-4)


def test_stored_files_keep_their_names_keys_and_seeded_values():
    keys, values, trained_weights = compute_stored_values()
    for path, expected_keys in read_expected_values()["stored keys"].items():
        if REPLACED_AUDIT_SET not in path:
            assert {key for key in expected_keys if REPLACED_AUDIT_SET not in key} <= set(keys[path]), path
    expected_values = read_expected_values()["stored values"]
    assert values["drawn targets"] == expected_values["drawn targets"]
    for key, expected_config in expected_values["set configs"].items():
        if not key.startswith(REPLACED_AUDIT_SET):
            assert values["set configs"][key] == expected_config
    np.testing.assert_allclose(trained_weights, read_expected_arrays()["trained weights"], atol=1e-4)


def test_stored_run_with_plugin_and_audit_resumes(tmp_path, monkeypatch):
    """The archive was written by 0.4.0, with a user's view and defense, measures, an audit and exports."""
    zipfile.ZipFile(DIRECTORY.parent / "stored/format-1-plugin.zip").extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    summary, findings = pd.read_csv("run/summary.csv"), json.loads(Path("run/audit.json").read_text())
    chunks = {path: path.read_bytes() for path in Path("run/units").rglob("*.parquet")}
    at.run_study("study.yaml", "run", device="cpu")
    assert {path: path.read_bytes() for path in Path("run/units").rglob("*.parquet")} == chunks
    pd.testing.assert_frame_equal(pd.read_csv("run/summary.csv")[summary.columns], summary)
    current_findings = json.loads(Path("run/audit.json").read_text())
    # The list also has the classes that only other attacks than transfer broke.
    weak_classes = {entry["name"]: entry for entry in current_findings["weakest_classes"]}
    current_findings["weakest_classes"] = [weak_classes[entry["name"]] for entry in findings["weakest_classes"]]
    assert select_keys(current_findings, findings) == findings
    extended = at.run_study(at.Study.from_file("study.yaml", limit=6), "run", device="cpu")
    assert extended["images"].max() == 6 and len(extended) == len(summary)


def test_stored_audit_gains_the_current_attacks(tmp_path, monkeypatch):
    zipfile.ZipFile(DIRECTORY.parent / "stored/format-1-plugin.zip").extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    (stored_level,) = json.loads(Path("run/audit.json").read_text())["levels"]
    chunks = {path: path.read_bytes() for path in Path("run/units").rglob("*.parquet")}
    settings = {"surrogates": "a.yaml", "defense": "jpeg", "budget": 3, "eps": stored_level["eps"], "limit": 4}
    findings = at.audit("b.yaml", "photos", "run", device="cpu", precision="fp32", queries=10, **settings)
    assert all(path.read_bytes() == content for path, content in chunks.items())
    assert findings.diagnostics and findings.levels[0].transfer.model_dump() == stored_level["transfer"]


def add_expected_values():
    keys, stored_values, trained_weights = compute_stored_values()
    values = {f"config {spec}": compute_config(spec) for spec in ATTACK_NAMES + SPECS}
    values |= {f"defense {defense}": at.defense(defense).to_config() for defense in DEFENSES}
    values |= {"stored keys": dict(sorted(keys.items())), "stored values": stored_values} | read_expected_values()
    arrays = {str(case): compute_perturbation(*case) for case in PIXEL_CASES} | {"trained weights": trained_weights}
    arrays |= {defense: compute_victim_inputs(defense) for defense in DEFENSES} | read_expected_arrays()
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in values.items()]
    (DIRECTORY / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    np.savez_compressed(DIRECTORY / "expected.npz", **arrays)


if __name__ == "__main__":
    add_expected_values()
