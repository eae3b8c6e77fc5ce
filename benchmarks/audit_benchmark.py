"""Compare the default audit with AutoAttack, and run it on masked and plain networks.

    python benchmarks/audit_benchmark.py cifar --data DIR --peers DIR      # the adversarially trained networks
    python benchmarks/audit_benchmark.py imagenet --data DIR --peers DIR   # an undefended ImageNet model
    python benchmarks/audit_benchmark.py masked --data DIR                 # masked variants of one network
    python benchmarks/audit_benchmark.py plain --data DIR                  # false masking flags
    python benchmarks/audit_benchmark.py transfer --data DIR               # the effect of stopping transfer early

--data is the directory of ADVTRANSFER_TEST_DATA, and --peers one that holds pyautoattack (see docs/development.md).
The audit's settings were chosen on the first 2,000 CIFAR-10 test images and the first 16 of nips17.
"""

import sys
import tempfile
import time
from pathlib import Path

import torch
from benchmark_utils import make_parser, print_table_header, print_table_row
from cifar_networks import (
    ADVERSARIALLY_TRAINED_NAMES,
    NETWORK_NAMES,
    RESNET_NAMES,
    load_cifar_network,
    load_test_images,
)
from masked_variants import MASKED_VARIANTS, MaskedResNet

import advtransfer as at
from advtransfer.core.tensors import convert_to_float
from advtransfer.data.discovery import open_images
from advtransfer.data.preprocessing import ResizeSpec

CIFAR_OFFSET, NIPS17_OFFSET = 6000, 200


def run_audit(model, images, labels, levels, **settings):
    """Return the findings and the wall time of an audit in a new directory, its files and report included."""
    with tempfile.TemporaryDirectory() as run_directory:
        start_time = time.perf_counter()
        findings = at.audit(model, (images, labels), run_directory, eps=[level / 255 for level in levels], **settings)
        return findings, time.perf_counter() - start_time


def run_autoattack(model, images, labels, level):
    """Return the number of images that stay correct under the standard version, and its wall time."""
    from pyautoattack import AutoAttack

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model.to(device).requires_grad_(False)
    start_time = time.perf_counter()
    attack = AutoAttack(model, eps=level / 255, version="standard", seed=0, device=device)
    _, predictions = attack.run_standard_evaluation(images, labels)
    return int((predictions == labels).sum()), time.perf_counter() - start_time


def compare_with_autoattack(model, images, labels, levels, **settings):
    findings, seconds = run_audit(model, images, labels, levels, **settings)
    counts, peer_seconds = zip(*(run_autoattack(model, images, labels, level) for level in levels), strict=True)
    transfer_seconds = sum(cost.seconds for cost in findings.costs if cost.role == "transfer")
    print_table_row(
        model.name,
        ", ".join(map(str, levels)),
        f"{findings.clean.right} of {len(images)}",
        ", ".join(str(level.worst_case.right) for level in findings.levels),
        ", ".join(map(str, counts)),
        f"{seconds:.1f}",
        f"{transfer_seconds:.1f}",
        f"{sum(peer_seconds):.1f}",
        f"{seconds / sum(peer_seconds):.3f}",
        f"{(seconds - transfer_seconds) / sum(peer_seconds):.3f}",
    )


def print_comparison_header():
    counts = ("Clean", "Robust: audit", "Robust: AutoAttack")
    times = ("Audit (s)", "Of that, transfer", "AutoAttack (s)", "Ratio", "Without transfer")
    print_table_header("Model", "eps (levels)", *counts, *times)


def load_cifar_inputs(arguments, default_count):
    indices = range(CIFAR_OFFSET if arguments.offset is None else arguments.offset, 10_000)[
        : arguments.images or default_count
    ]
    surrogates = [load_cifar_network(arguments.data, name) for name in RESNET_NAMES]
    return *load_test_images(arguments.data, indices), surrogates


def benchmark_cifar(arguments):
    images, labels, surrogates = load_cifar_inputs(arguments, 400)
    print_comparison_header()
    for name in arguments.only or ADVERSARIALLY_TRAINED_NAMES:
        model, others = load_cifar_network(arguments.data, name), [item for item in surrogates if item.name != name]
        compare_with_autoattack(model, images, labels, arguments.levels or (2, 4, 8), surrogates=others)


def benchmark_imagenet(arguments):
    image_set = open_images(Path(arguments.data, "nips17"))
    indices = range(NIPS17_OFFSET if arguments.offset is None else arguments.offset, len(image_set))[
        : arguments.images or 32
    ]
    pixels = ResizeSpec((3, 224, 224)).load_batch(image_set, list(image_set.read_encoded_images(indices)))
    labels = torch.tensor([int(image_set.labels[index]) - image_set.first_index for index in indices])
    print_comparison_header()
    for name in arguments.only or ["resnet18.a1_in1k"]:
        compare_with_autoattack(at.load_model(name), convert_to_float(pixels), labels, arguments.levels or (1,))


def build_exported_variants(model, directory):
    """Return the variants of `model` that are not PyTorch modules: an ONNX file, and functions that call it."""
    path = Path(directory, "model.onnx")
    module = MaskedResNet(model).eval()
    torch.onnx.export(module, (torch.rand(2, 3, 32, 32),), path, dynamic_shapes=({0: "batch"},), verbose=False)
    export = at.load_model(path).replace_traits(classes=model.classes)
    return {
        "onnx": export,
        "opaque_scores": at.Model(lambda images: export(images.detach()).numpy(), classes=model.classes),
        "labels_only": at.Model(lambda images: export(images.detach()).argmax(1).numpy(), classes=model.classes),
    }


def benchmark_masked(arguments):
    """Audit each variant with the lowest whole-percent threshold that the unmasked network fails."""
    images, labels, surrogates = load_cifar_inputs(arguments, 400)
    model, (level,) = load_cifar_network(arguments.data, "resnet4b_adv"), arguments.levels or (8,)
    # Transfer does not decide the worst case here, so it gets the cheapest surrogate.
    settings = {"surrogates": surrogates[:1], "budget": 4}
    reference = run_audit(model, images, labels, [level], **settings)[0].levels[0].worst_case
    threshold = int(100 * reference.low + 1) / 100
    print(f"Unmasked: {reference.right} of {len(images)} robust at {level}/255. Threshold: {threshold:.0%}.\n")
    print_table_header("Variant", "Clean", "Robust", "Difference (points)", "Outcome", "Inconclusive", "Detected", "s")
    with tempfile.TemporaryDirectory() as directory:
        variants = {name: build(model) for name, build in MASKED_VARIANTS.items()}
        variants |= build_exported_variants(model, directory)
        for name in arguments.only or variants:
            findings, seconds = run_audit(variants[name], images, labels, [level], fail_under=threshold, **settings)
            worst_case = findings.levels[0].worst_case
            print_table_row(
                name,
                findings.clean.right,
                worst_case.right,
                f"{100 * (worst_case.accuracy - reference.accuracy):+.1f}",
                findings.outcome,
                "yes" if findings.inconclusive_causes else "no",
                ", ".join(list_detected_names(findings)),
                f"{seconds:.0f}",
            )


def benchmark_plain(arguments):
    images, labels, surrogates = load_cifar_inputs(arguments, 400)
    print_table_header("Network", "Clean", "Robust", "Masking flag", "Inconclusive", "Detected", "s")
    for name in arguments.only or NETWORK_NAMES:
        others = [item for item in surrogates if item.name != name]
        model = load_cifar_network(arguments.data, name)
        findings, seconds = run_audit(model, images, labels, arguments.levels or (2, 8), surrogates=others)
        print_table_row(
            name,
            findings.clean.right,
            ", ".join(str(level.worst_case.right) for level in findings.levels),
            "yes" if findings.masked_gradients else "no",
            "yes" if findings.inconclusive_causes else "no",
            ", ".join(list_detected_names(findings)),
            f"{seconds:.0f}",
        )


def benchmark_transfer(arguments):
    images, labels, surrogates = load_cifar_inputs(arguments, 100)
    print_table_header("Network", "Transfer", "Clean", "Robust under transfer", "Passes per image and eps")
    for name in arguments.only or ["lenet"]:
        model, others = load_cifar_network(arguments.data, name), [item for item in surrogates if item.name != name]
        for label, budget in (("Stopped early", None), ("In full", 100)):
            findings, _ = run_audit(model, images, labels, arguments.levels or (2, 8), surrogates=others, budget=budget)
            counts = ", ".join(str(level.transfer.right) for level in findings.levels)
            print_table_row(name, label, findings.clean.right, counts, f"{findings.passes:.1f}")


def list_detected_names(findings):
    return [diagnostic.name for diagnostic in findings.diagnostics if diagnostic.detected]


BENCHMARKS = {
    "cifar": benchmark_cifar,
    "imagenet": benchmark_imagenet,
    "masked": benchmark_masked,
    "plain": benchmark_plain,
    "transfer": benchmark_transfer,
}


def main():
    parser = make_parser(__doc__)
    parser.add_argument("benchmark", choices=BENCHMARKS)
    parser.add_argument("--data", required=True)
    parser.add_argument("--peers")
    parser.add_argument("--images", type=int, help="the number of images")
    parser.add_argument("--offset", type=int, help="the index of the first image")
    parser.add_argument("--levels", type=int, nargs="+", help="eps in 8-bit levels")
    parser.add_argument("--only", nargs="+", help="the networks or variants to run")
    arguments = parser.parse_args()
    if arguments.peers:
        sys.path.append(arguments.peers)
    BENCHMARKS[arguments.benchmark](arguments)


if __name__ == "__main__":
    main()
