"""Compare the attack success rate of MI-FGSM in bf16 and in float32 on the same images, with a paired interval.

    python benchmarks/precision.py --images nips17 --limit 300 --out runs/precision

On a CPU without native bf16, convolutions take bf16 inputs and round their outputs to bf16, but multiply in float32,
as bf16 hardware does. PyTorch's own fallback would take days.
"""

from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from benchmark_utils import make_parser
from scipy import stats
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import advtransfer as at
from advtransfer.engine.devices import has_native_bf16, select_device

BF16_ATTACK = "mi-fgsm:precision=bf16"
FP32_ATTACK = "mi-fgsm:precision=fp32"


class Bf16ConvolutionEmulator(TorchDispatchMode):
    """Computes bf16 convolutions in float32, and rounds their outputs to bf16."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if "convolution" not in func.__name__ or args[0].dtype != torch.bfloat16:
            return func(*args, **kwargs)
        result = func(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs)
        return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, result)


def print_paired_difference(label, results):
    """Print both attack success rates and their difference, with a 95% bootstrap interval over images."""
    success_table = 100 * results.pivot_table(index="id", columns="attack", values="hit")
    bf16_successes, fp32_successes = success_table[BF16_ATTACK], success_table[FP32_ATTACK]
    differences = bf16_successes - fp32_successes
    low, high = stats.bootstrap([differences], np.mean, method="percentile", random_state=0).confidence_interval
    print(
        f"{label}, {len(differences)} images: bf16 {bf16_successes.mean():.1f}, fp32 {fp32_successes.mean():.1f}; "
        f"difference {differences.mean():+.1f} ({low:+.1f} to {high:+.1f})"
    )


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--images", required=True)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--surrogate", default="resnet34.tv_in1k")
    parser.add_argument("--victims", nargs="+", default=["densenet121.tv_in1k", "resnet50.a1_in1k"])
    options = parser.parse_args()

    study = at.Study(
        images=options.images,
        limit=options.limit,
        surrogate=options.surrogate,
        victims=options.victims,
        attacks=[BF16_ATTACK, FP32_ATTACK],
        eps="8/255",
    )
    has_bf16 = has_native_bf16(select_device(None))
    with nullcontext() if has_bf16 else Bf16ConvolutionEmulator():
        at.run_study(study, options.out)
    print(f"bf16 is {'native' if has_bf16 else 'emulated'}.")
    results = pd.read_parquet(options.out / "results.parquet").query("correct")
    for victim, victim_results in results.groupby("victim"):
        print_paired_difference(victim, victim_results)
    print_paired_difference("Mean over the victims", results)


if __name__ == "__main__":
    main()
