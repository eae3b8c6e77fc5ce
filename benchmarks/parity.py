"""Compare attack success rates with torchattack's on the same images, for each method that both libraries implement.

    pip install --no-deps --ignore-requires-python --target .peers torchattack==1.7.2
    python benchmarks/parity.py --images nips17 --out runs/parity

torchattack runs as an attack function inside a study, so the same command resumes. The p-values are from McNemar's
exact one-sided test, with the Bonferroni correction.
"""

import copy
import sys
from typing import NamedTuple

import pandas as pd
import torch
from benchmark_utils import make_parser, print_table_header, print_table_row
from scipy.stats import binomtest

import advtransfer as at


class SharedMethod(NamedTuple):
    peer_class_name: str
    # The name of the sample count in torchattack's constructor, and in advtransfer's spec.
    peer_sample_parameter: str
    sample_setting: str = "samples"
    published_sample_count: int = 20
    has_feature_layer: bool = False


METHODS = {
    "vmi-fgsm": SharedMethod("VMIFGSM", "n"),
    "vni-fgsm": SharedMethod("VNIFGSM", "n"),
    "gra": SharedMethod("GRA", "num_neighbors"),
    "admix": SharedMethod("Admix", "size", sample_setting="partners", published_sample_count=3),
    "ssa": SharedMethod("SSA", "num_spectrum"),
    "bsr": SharedMethod("BSR", "num_scale"),
    "decowa": SharedMethod("DeCoWA", "num_warping"),
    "fia": SharedMethod("FIA", "num_ens", published_sample_count=30, has_feature_layer=True),
    "bfa": SharedMethod("BFA", "num_ens", published_sample_count=30, has_feature_layer=True),
}


def build_attack_spec(method_name, sample_count, layer):
    method = METHODS[method_name]
    spec = f"{method_name}:{method.sample_setting}={sample_count}"
    return f"{spec},layer={layer}" if method.has_feature_layer else spec


def build_peer_attack(method_name, sample_count, layer, surrogate):
    """Return torchattack's implementation of a method as an attack function for a study."""
    import torchattack

    method = METHODS[method_name]
    attack_class = getattr(torchattack, method.peer_class_name)
    # A copy, since torchattack leaves hooks on the model. Only its BFA needs trainable weights.
    surrogate_copy = copy.deepcopy(surrogate).requires_grad_(method_name == "bfa")
    settings = {method.peer_sample_parameter: sample_count}
    if method.has_feature_layer:
        settings["feature_layer_cfg"] = f"module.{layer}"

    def run_peer_attack(model, images, labels, eps):
        arguments = {"eps": eps, **settings}
        if method_name in ("admix", "bfa"):
            arguments["num_classes"] = model(images[:1]).shape[1]
        return attack_class(surrogate_copy, None, torch.device(images.device), **arguments)(images, labels)

    run_peer_attack.__name__ = f"torchattack {method_name} {sample_count}"
    return run_peer_attack


def compute_mcnemar_p_value(successes, peer_successes):
    """Return the one-sided p-value for the hypothesis that `successes` has a lower rate than `peer_successes`."""
    discordant_count = int((successes != peer_successes).sum())
    if discordant_count == 0:
        return 1.0
    return binomtest(int((successes & ~peer_successes).sum()), discordant_count, alternative="less").pvalue


def main():
    parser = make_parser(__doc__)
    parser.add_argument("methods", nargs="*", default=list(METHODS))
    parser.add_argument("--images", required=True)
    parser.add_argument("--out", required=True)
    parser.add_argument("--limit", type=int, default=100)
    parser.add_argument("--surrogate", default="resnet34.tv_in1k")
    parser.add_argument("--victim", default="resnet50.a1_in1k")
    parser.add_argument("--layer", default="layer2", help="the surrogate's feature layer for FIA and BFA")
    parser.add_argument("--eps", default="8/255")
    parser.add_argument("--samples", type=int, help="the maximum sample count, for both libraries")
    parser.add_argument("--unit-size", type=int, default=4, help="torchattack's batch size; its Admix mixes the batch")
    parser.add_argument("--peers", default=".peers", help="the directory that contains torchattack")
    options = parser.parse_args()

    sys.path.append(options.peers)
    surrogate = at.load_model(options.surrogate)
    peer_attacks_by_spec = {}
    for method_name in options.methods:
        sample_count = METHODS[method_name].published_sample_count
        if options.samples:
            sample_count = min(options.samples, sample_count)
        spec = build_attack_spec(method_name, sample_count, options.layer)
        peer_attacks_by_spec[spec] = build_peer_attack(method_name, sample_count, options.layer, surrogate)
    study = at.Study(
        images=options.images,
        limit=options.limit,
        surrogate=surrogate,
        victim=options.victim,
        attacks=[*peer_attacks_by_spec, *peer_attacks_by_spec.values()],
        eps=options.eps,
        precision="fp32",
        unit_size=options.unit_size,
    )
    at.run_study(study, options.out)

    results = pd.read_parquet(f"{options.out}/results.parquet").query("correct")
    success_table = results.pivot(index="id", columns="attack", values="hit").astype(bool)
    print(f"Attack success rate in percent of {len(success_table)} correctly classified images.\n")
    print_table_header("Method", "advtransfer", "torchattack", "p-value (advtransfer lower)")
    for spec, peer_attack in peer_attacks_by_spec.items():
        successes, peer_successes = success_table[spec], success_table[peer_attack.__name__]
        p_value = min(compute_mcnemar_p_value(successes, peer_successes) * len(peer_attacks_by_spec), 1)
        print_table_row(
            f"`{spec}`", f"{100 * successes.mean():.0f}", f"{100 * peer_successes.mean():.0f}", f"{p_value:.2f}"
        )


if __name__ == "__main__":
    main()
