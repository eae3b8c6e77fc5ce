"""Edits of a transformer's attention, both as a fused op and as separate matmul and softmax ops."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from advtransfer.attacks.edits.edit import Edit
from advtransfer.core.errors import InputError
from advtransfer.core.parts import register_part
from advtransfer.core.random_streams import RandomStreams
from advtransfer.engine.surrogate import SurrogateRunner
from advtransfer.engine.tracing.graph import MULTI_HEAD_ATTENTION, Op, OpGraph
from advtransfer.engine.tracing.hooks import OpFunction, OpHooks, attach_gradient_hook, make_output_hook
from advtransfer.engine.tracing.profiling import WEIGHTED_OPS

_FUSED_ATTENTION = "scaled_dot_product_attention"
_MATMULS = ("matmul", "bmm")
_PRODUCTS = (*_MATMULS, "baddbmm", "einsum")


class _UnfusedAttention(NamedTuple):
    # None if the scores are not a product of two activations.
    score_product: Op | None
    softmax: Op
    value_product: Op

    @property
    def has_standard_layout(self) -> bool:
        """Whether the products are `query @ key.mT` and `weights @ value`."""
        return (
            self.score_product is not None
            and {self.score_product.name, self.value_product.name} <= set(_MATMULS)
            and self.softmax.is_ancestor_of(self.value_product.inputs[0])
        )


@register_part("skip-attention")
class SkipAttention(Edit):
    """A stop-gradient on the attention weights (PNA)."""

    requirement = "attention"
    replaced_derivative = "attention"

    def taps(self, surrogate: SurrogateRunner, rng: RandomStreams) -> OpHooks:
        for op in surrogate.wiring.find_ops(_FUSED_ATTENTION, MULTI_HEAD_ATTENTION):
            yield op, _detach_query_and_key
        for attention in _find_unfused_attention(surrogate.wiring):
            yield attention.softmax, make_output_hook(Tensor.detach)


def _detach_query_and_key(run: OpFunction, query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return run(query.detach(), key.detach(), *args, **kwargs)


@register_part("trim-tokens")
class TrimTokens(Edit):
    """Scaled gradients in attention and MLP blocks, set to zero at the tokens with extreme values (TGR).

    Args:
        attention: The factor on the gradient of the attention scores.
        qkv: The factor on the gradients of the queries, keys and values.
        mlp: The factor on the gradient of each MLP's output.
    """

    requirement = "attention outside of nn.MultiheadAttention"
    replaced_derivative = "attention"
    attention: float = Field(0.25, ge=0, le=1)
    qkv: float = Field(0.75, ge=0, le=1)
    mlp: float = Field(0.5, ge=0, le=1)

    def taps(self, surrogate: SurrogateRunner, rng: RandomStreams) -> OpHooks:
        graph = surrogate.wiring
        fused_ops, unfused_attentions = graph.find_ops(_FUSED_ATTENTION), _find_unfused_attention(graph)
        attention_ops = {*fused_ops, *(attention.softmax for attention in unfused_attentions)}
        if not attention_ops:
            return
        unsupported_count = len(graph.find_ops(MULTI_HEAD_ATTENTION))
        unsupported_count += sum(not attention.has_standard_layout for attention in unfused_attentions)
        if unsupported_count and self.where_possible:
            return
        if unsupported_count:
            raise InputError(
                f"Edit '{self.get_name()}' cannot edit {unsupported_count} attention layers of {graph.model_name}: "
                "it supports scaled_dot_product_attention and softmax(query @ key.mT) @ value, but not "
                "nn.MultiheadAttention or einsum. Use a different surrogate or attack."
            )
        for op in fused_ops:
            yield op, self._run_fused_attention
        for score_product, softmax, value_product in unfused_attentions:
            assert score_product is not None
            yield score_product, self._run_score_matmul
            yield softmax, self._run_softmax
            yield value_product, self._run_value_matmul
        for op, channel_dimension in _find_mlp_outputs(graph, attention_ops):
            yield op, make_output_hook(partial(self._trim_mlp_output, channel_dimension))

    def _trim_mlp_output(self, channel_dimension: int, output: Tensor) -> Tensor:
        channels_last = output.movedim(channel_dimension, -1)
        tokens = _attach_token_trimming(channels_last.flatten(1, -2), self.mlp)
        return tokens.view_as(channels_last).movedim(-1, channel_dimension)

    def _run_score_matmul(self, run: OpFunction, query: Tensor, key_transposed: Tensor) -> Tensor:
        return run(_attach_token_trimming(query, self.qkv), _attach_token_trimming(key_transposed.mT, self.qkv).mT)

    def _run_softmax(self, run: OpFunction, scores: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return run(attach_gradient_hook(scores, self._trim_score_gradient), *args, **kwargs)

    def _run_value_matmul(self, run: OpFunction, weights: Tensor, value: Tensor) -> Tensor:
        return run(weights, _attach_token_trimming(value, self.qkv))

    def _run_fused_attention(
        self,
        run: OpFunction,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if is_causal or enable_gqa:
            raise InputError(
                f"Edit '{self.get_name()}' does not support attention with is_causal=True or enable_gqa=True. "
                "Use a different surrogate or attack."
            )
        query, key, value = (_attach_token_trimming(tokens, self.qkv) for tokens in (query, key, value))
        scores = query * (scale or query.shape[-1] ** -0.5) @ key.mT
        if attn_mask is not None:
            scores = scores + (attn_mask if attn_mask.is_floating_point() else attn_mask.to(scores).log())
        return attach_gradient_hook(scores, self._trim_score_gradient).softmax(-1) @ value

    def _trim_score_gradient(self, gradient: Tensor) -> Tensor:
        """Scale the (..., queries, keys) `gradient`, and zero the rows and columns of each head's extreme entries."""
        flat_gradient, column_count = gradient.flatten(-2), gradient.shape[-1]
        extremes = torch.stack([flat_gradient.argmax(-1), flat_gradient.argmin(-1)], -1)
        row_mask = gradient.new_ones(gradient.shape[:-1]).scatter_(-1, extremes // column_count, 0)
        column_mask = gradient.new_ones(*gradient.shape[:-2], column_count).scatter_(-1, extremes % column_count, 0)
        return gradient * (self.attention * row_mask)[..., None] * column_mask[..., None, :]


def _attach_token_trimming(tokens: Tensor, scale: float) -> Tensor:
    """Scale the gradient of the (..., tokens, channels) tensor, and zero each channel's maximum and minimum."""

    def trim_gradient(gradient: Tensor) -> Tensor:
        return (gradient * scale).scatter_(-2, torch.stack([gradient.argmax(-2), gradient.argmin(-2)], -2), 0)

    return attach_gradient_hook(tokens, trim_gradient)


def _find_unfused_attention(graph: OpGraph) -> list[_UnfusedAttention]:
    """Return each softmax whose output weights other activations in a product. Layers may lie between the two."""
    products = [op for op in graph.find_ops(*_PRODUCTS) if len(op.inputs) >= 2]
    attentions: list[_UnfusedAttention] = []
    for softmax in graph.find_ops("softmax"):
        # Both operands of a later block's product depend on this softmax.
        value_product = next((op for op in products if sum(map(softmax.is_ancestor_of, op.inputs)) == 1), None)
        if value_product is None:
            continue
        score_product = next((op for op in reversed(products) if op.is_ancestor_of(softmax)), None)
        if any(score_product is attention.value_product for attention in attentions):
            score_product = None
        attentions.append(_UnfusedAttention(score_product, softmax, value_product))
    return attentions


def _find_mlp_outputs(graph: OpGraph, attention_ops: set[Op]) -> Iterator[tuple[Op, int]]:
    """Yield the output op of each MLP, and its channel dimension."""
    for skip in graph.skip_connections:
        if len(skip.merge.shape) == 3 and attention_ops.isdisjoint(skip.branch):
            yield skip.branch[-1], -1
    # On feature maps, only the block that follows attention is an MLP: a hybrid also has convolutional blocks.
    # A branch with a single layer is a position encoding.
    blocks = [skip for skip in graph.skip_connections if sum(op.name in WEIGHTED_OPS for op in skip.branch) > 1]
    for previous, block in pairwise(blocks):
        follows_attention = not attention_ops.isdisjoint(previous.branch)
        if len(block.merge.shape) > 3 and follows_attention and attention_ops.isdisjoint(block.branch):
            last_layer = [op for op in block.branch if op.name in WEIGHTED_OPS][-1]
            yield last_layer, -1 if last_layer.name == "linear" else 1
