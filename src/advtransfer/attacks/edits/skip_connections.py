"""Edits of skip connections."""

from functools import partial
from typing import Any

from pydantic import Field
from torch import Tensor

from advtransfer.attacks.edits.edit import Edit
from advtransfer.core.parts import register_part
from advtransfer.core.random_streams import RandomStreams
from advtransfer.core.tensors import copy_to_device
from advtransfer.engine.surrogate import SurrogateRunner
from advtransfer.engine.tracing.graph import ACTIVATIONS, SkipConnection
from advtransfer.engine.tracing.hooks import OpFunction, OpHooks, attach_gradient_hook, make_output_hook


@register_part("skip-gradient")
class SkipGradient(Edit):
    """A factor of `gamma` on the gradient of each residual branch that has an identity skip connection (SGM)."""

    requirement = "residual or dense blocks"
    replaced_derivative = "residual branches"
    gamma: float = Field(0.2, ge=0, le=1)

    def taps(self, surrogate: SurrogateRunner, rng: RandomStreams) -> OpHooks:
        hook = make_output_hook(lambda output: attach_gradient_hook(output, lambda gradient: gradient * self.gamma))
        return [(skip.branch[-1], hook) for skip in surrogate.wiring.skip_connections if skip.is_identity]


@register_part("erosion")
class Erosion(Edit):
    """Random channel factors of 1 +/- `spread` on skip connections or, without residual sums, dropout (Ghost)."""

    requirement = "residual sums or activations"
    spread: float = Field(0.22, ge=0, le=1)
    dropout: float = Field(0.012, ge=0, lt=1)

    def taps(self, surrogate: SurrogateRunner, rng: RandomStreams) -> OpHooks:
        graph = surrogate.wiring
        residual_skips = [
            skip for skip in graph.skip_connections if "add" in skip.merge.name and skip.merge.is_batch_first
        ]
        if residual_skips:
            return [
                (skip.merge, partial(self._run_eroded_sum, skip, rng.fold_in(index)))
                for index, skip in enumerate(residual_skips)
            ]
        activations = [op for op in graph.find_ops(*ACTIVATIONS) if op.is_batch_first]
        return [
            (op, make_output_hook(partial(self._apply_dropout, rng.fold_in(index))))
            for index, op in enumerate(activations)
        ]

    def _run_eroded_sum(
        self, skip: SkipConnection, rng: RandomStreams, run: OpFunction, *args: Tensor, **kwargs: Any
    ) -> Tensor:
        operands = list(args)
        skip_index = 1 - skip.merge.inputs.index(skip.branch[-1])
        skip_input = operands[skip_index]
        channel_dimension = 1 if skip_input.ndim == 4 else -1  # tokens have their channels last
        channel_count = skip_input.shape[channel_dimension]
        factor_shape = [-1] + [1] * (skip_input.ndim - 1)
        factor_shape[channel_dimension] = channel_count
        factors = 1 + self.spread * (2 * rng.uniform(channel_count) - 1)
        operands[skip_index] = skip_input * copy_to_device(skip_input, factors.view(factor_shape))
        return run(*operands, **kwargs)

    def _apply_dropout(self, rng: RandomStreams, output: Tensor) -> Tensor:
        return output * (rng.uniform_like(output) >= self.dropout) / (1 - self.dropout)
