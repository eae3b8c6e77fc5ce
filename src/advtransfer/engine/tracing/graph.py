"""The op graph of a model, recorded from one forward pass. It needs no architecture-specific code."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from advtransfer.core.errors import InputError, make_unknown_name_error
from advtransfer.engine.tracing.profiling import WEIGHTED_OPS, find_tensors, get_model_device, use_eval_mode
from advtransfer.models.model import Model

# Op names, for `OpGraph.find_ops`.
RELUS = ("relu", "relu6", "hardtanh")
ACTIVATIONS = (*RELUS, "leaky_relu", "gelu", "silu", "hardswish")
MULTI_HEAD_ATTENTION = "multi_head_attention_forward"
_ADDITIONS = ("add", "radd", "iadd")
_CONCATENATIONS = ("cat", "concat", "concatenate")

# The number of sequential weighted layers inside an op.
_LAYER_COUNTS = dict.fromkeys(WEIGHTED_OPS, 1) | {MULTI_HEAD_ATTENTION: 2}
# The published feature layers of ResNets, DenseNets and VGG all end the stage nearest to this fraction of the depth.
_MIDDLE_DEPTH_FRACTION = 0.45
_MIN_STAGE_DEPTH_FRACTION = 0.15
_MAX_STAGE_DEPTH_FRACTION = 0.75


@dataclass(frozen=True, eq=False)
class Op:
    """One call of a PyTorch function on a tensor that depends on the input image: a node of an `OpGraph`.

    Ops compare and hash by identity, and are valid only for the graph that recorded them.

    Attributes:
        index: The index in execution order. Op 0 is the input, named "image". It can differ from the index in
            `OpGraph.ops`, which omits the ops that do not affect the logits.
        name: The function's name without surrounding underscores, such as "conv2d", "relu" or "add". Functions,
            tensor methods, their in-place forms and the ATen overloads of an exported model share one name.
        ordinal: The 1-based count of this call among all calls with this name. With `name`, it identifies the op
            in later forward passes.
        inputs: The ops that produced its tensor arguments, in argument order. Weights and constants are omitted.
        shape: The output shape for a batch of one image, or () if the output is not a single tensor.
        in_place: Whether the op writes its output to its first argument.
        depth: The number of convolutions and linear layers on the longest path from the image, including this op.
        ancestor_mask: A bit set of the `index` of this op and of every op that it depends on.
    """

    index: int
    name: str
    ordinal: int
    inputs: tuple["Op", ...] = field(repr=False)
    shape: tuple[int, ...]
    in_place: bool
    depth: int
    ancestor_mask: int = field(repr=False)

    @property
    def is_batch_first(self) -> bool:
        """Whether the output's first axis is the batch axis, judged by its size of 1 for one image."""
        return self.shape[:1] == (1,)

    @property
    def output_height(self) -> int:
        """The height H of an (N, C, H, W) output, or 0 if the output is not 4-dimensional."""
        return self.shape[2] if len(self.shape) == 4 else 0

    def is_ancestor_of(self, other: "Op") -> bool:
        """Return whether `other` is this op, or depends on its output directly or indirectly."""
        return _has_bit(other.ancestor_mask, self.index)


@dataclass(frozen=True)
class SkipConnection:
    """A residual or dense connection: a branch of layers, merged with a path that bypasses it.

    Attributes:
        merge: The addition or concatenation that joins the paths.
        branch: The ops of the residual branch in execution order. The last one is an input of `merge`.
        is_identity: Whether the bypass carries the branch's input unchanged, without a projection.
    """

    merge: Op
    branch: tuple[Op, ...]
    is_identity: bool


class OpGraph:
    """The dataflow graph of a model, recorded from one forward pass on a gray image in eval mode.

    An edit gets it from `SurrogateRunner.wiring`, and selects the ops to hook by name, layer or structure. The nodes
    are function calls, not modules, so `x + y` and `F.relu(x)` can be hooked too. A function such as
    `F.multi_head_attention_forward` is one op. The model must execute the same ops for every batch.

    Args:
        model: The model to record. It is not modified.
        image_shape: (C, H, W) of the input images.

    Attributes:
        model_name: The name of `model`, for error messages.
        height: The height H of the input images.
        ops: The ops that the logits depend on, in execution order, starting with the input. It is empty if the
            model computes its logits outside PyTorch.
    """

    def __init__(self, model: Model, image_shape: Sequence[int]) -> None:
        self.model_name = model.name
        self.image_height = image_shape[1]
        image = torch.full((1, *image_shape), 0.5, device=get_model_device(model))
        recorder = _GraphRecorder(image)
        with ExitStack() as stack, torch.no_grad(), use_eval_mode(model):
            for name, layer in model.module.named_modules():
                if name:
                    stack.enter_context(layer.register_forward_pre_hook(partial(recorder.record_layer_start, name)))
                    stack.enter_context(layer.register_forward_hook(partial(recorder.record_layer_output, name)))
            with recorder:
                logits_op = recorder.find_producer(model(image))
        self.ops = [] if logits_op is None else [op for op in recorder.ops if op.is_ancestor_of(logits_op)]
        self._layer_start_indices = recorder.layer_start_indices
        self._layer_output_ops = recorder.layer_output_ops

    def find_ops(self, *names: str) -> list[Op]:
        """Return the ops whose `Op.name` is one of `names`, in execution order."""
        return [op for op in self.ops if op.name in names]

    def find_consumers(self, producer: Op) -> list[Op]:
        """Return the ops that take the output of `producer` as an argument, in execution order."""
        return [op for op in self.ops if producer in op.inputs]

    @cached_property
    def skip_connections(self) -> list[SkipConnection]:
        """The skip connections of residual and dense blocks in execution order, one per branch."""
        skips_by_branch_end: dict[Op, SkipConnection] = {}
        for merge in self.find_ops(*_ADDITIONS, *_CONCATENATIONS):
            *bypass_ops, branch_end = sorted(merge.inputs, key=lambda op: op.depth)
            if not bypass_ops or branch_end.depth == bypass_ops[-1].depth:
                continue
            is_identity = all(op.is_ancestor_of(branch_end) for op in bypass_ops)
            if merge.name in _CONCATENATIONS:
                # A dense block concatenates the branch's input. An Inception block concatenates parallel paths.
                is_skip = is_identity
            else:
                is_skip = all(op.shape == branch_end.shape for op in bypass_ops)
            if is_skip:
                branch_mask = branch_end.ancestor_mask & ~_merge_ancestor_masks(bypass_ops)
                branch = tuple(op for op in self.ops if _has_bit(branch_mask, op.index) and "cat" not in op.name)
                skips_by_branch_end.setdefault(branch_end, SkipConnection(merge, branch, is_identity))
        return list(skips_by_branch_end.values())

    def find_late_ops(self, start_layer: str | None) -> list[Op]:
        """Return the ops from a layer to the logits, in execution order.

        Args:
            start_layer: A name from the module's `named_modules()`; its own ops are included. None starts after the
                first block of the second-to-last stage, where a stage is the layers with one feature map height.

        Raises:
            InputError: As `find_output_op`.
        """
        if start_layer is not None:
            self._validate_layer(start_layer)
            return [op for op in self.ops if op.index >= self._layer_start_indices[start_layer]]
        spatial_ops = [op for op in self.find_ops(*WEIGHTED_OPS) if op.output_height > 1]
        last_two_heights = sorted({op.output_height for op in spatial_ops})[:2]
        stage_height = max(last_two_heights, default=0)
        stage_ops = [op for op in self._iter_block_ends() if op.output_height == stage_height]
        stage_ops = stage_ops or [op for op in spatial_ops if op.output_height == stage_height]
        return [op for op in self.ops if op.index > stage_ops[0].index] if stage_ops else []

    def find_output_op(self, layer: str | None) -> Op:
        """Return the op that produces the output of a layer.

        Args:
            layer: A name from the module's `named_modules()`, such as "layer2". None selects the end of the stage
                or block nearest to 45% of the model's depth.

        Raises:
            InputError: If `layer` is unknown or its output is not batch-first, or if no middle layer is found.
        """
        if layer is None:
            return self._middle_op
        self._validate_layer(layer)
        return self._layer_output_ops[layer]

    def _validate_layer(self, layer: str) -> None:
        if layer not in self._layer_output_ops:
            raise make_unknown_name_error(f"layer of {self.model_name}:", layer, self._layer_output_ops)
        op = self._layer_output_ops[layer]
        if not op.is_batch_first:
            raise InputError(
                f"Layer '{layer}' of {self.model_name} has output shape {op.shape} for one image. Choose a layer "
                "whose output has the batch as its first axis."
            )

    @cached_property
    def _middle_op(self) -> Op:
        max_depth = self.ops[-1].depth if self.ops else 0
        hidden_ops = [op for op in self.ops if op.is_batch_first and 0 < op.depth < max_depth]
        trunk_ops = [op for op in self._iter_trunk_ops() if op in hidden_ops] or hidden_ops
        block_ends = [op for op in self._iter_block_ends() if op in trunk_ops]
        # A stage ends at the last block end with its height or, without one, at the last trunk op.
        stage_ends_by_height = {op.output_height: op for op in trunk_ops + block_ends if op.output_height > 1}
        stage_ends = [
            op
            for op in stage_ends_by_height.values()
            if _MIN_STAGE_DEPTH_FRACTION < op.depth / max_depth < _MAX_STAGE_DEPTH_FRACTION
        ]
        candidates = stage_ends or block_ends or trunk_ops
        if not candidates:
            raise InputError(f"Cannot find a middle layer in {self.model_name}. Set `layer` to a module name.")
        # Reversed, so that the later op wins a tie.
        return min(reversed(candidates), key=lambda op: abs(op.depth - _MIDDLE_DEPTH_FRACTION * max_depth))

    def _iter_block_ends(self) -> Iterator[Op]:
        """Yield each skip connection's merge op, or the activation that is its only consumer."""
        for skip in self.skip_connections:
            consumers = self.find_consumers(skip.merge)
            yield consumers[0] if len(consumers) == 1 and consumers[0].name in ACTIVATIONS else skip.merge

    def _iter_trunk_ops(self) -> Iterator[Op]:
        """Yield the ops that lie on every path from the image to the logits."""
        last_consumer_indices = {producer: op.index for op in self.ops for producer in op.inputs}
        max_consumer_index = 0
        for op in self.ops:
            if max_consumer_index <= op.index:
                yield op
            max_consumer_index = max(max_consumer_index, last_consumer_indices.get(op, 0))


def get_op_name(function: Callable[..., Any]) -> str:
    """Return `Op.name` for `function`, such as "relu" for `F.relu`, `Tensor.relu_` and `aten.relu.default`."""
    return str(getattr(function, "__name__", "")).partition(".")[0].strip("_")


def _has_bit(mask: int, index: int) -> bool:
    return bool((mask >> index) & 1)


def _merge_ancestor_masks(ops: Iterable[Op]) -> int:
    mask = 0
    for op in ops:
        mask |= op.ancestor_mask
    return mask


class _GraphRecorder(TorchFunctionMode):
    def __init__(self, image: Tensor) -> None:
        super().__init__()
        input_op = Op(
            index=0,
            name="image",
            ordinal=0,
            inputs=(),
            shape=tuple(image.shape),
            in_place=False,
            depth=0,
            ancestor_mask=1,
        )
        self.ops = [input_op]
        self.layer_start_indices: dict[str, int] = {}
        self.layer_output_ops: dict[str, Op] = {}
        self._call_counts: Counter[str] = Counter()
        # By tensor id. Holding the tensors prevents reuse of their ids.
        self._producers = {id(image): input_op}
        self._tensors = [image]

    def find_producer(self, value: Any) -> Op | None:
        """Return the op that produced the first tensor in `value` that depends on the image."""
        tensors = self._find_traced_tensors(value)
        return self._producers[id(tensors[0])] if tensors else None

    def record_layer_start(self, name: str, layer: nn.Module, inputs: Any) -> None:
        self.layer_start_indices.setdefault(name, len(self.ops))

    def record_layer_output(self, name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        if op := self.find_producer(output):
            self.layer_output_ops[name] = op

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = get_op_name(func)
        self._call_counts[name] += 1
        inputs = self._find_traced_tensors([args, kwargs])
        input_versions = [tensor._version for tensor in inputs]
        result = func(*args, **(kwargs or {}))
        outputs = find_tensors(args[0] if name == "setitem" else result)
        if not inputs or not outputs:
            return result
        in_place = bool(args) and outputs[0] is args[0]
        # A call that returns its input unmodified, such as dropout in eval mode, is not an op.
        if in_place and id(args[0]) in self._producers and input_versions == [tensor._version for tensor in inputs]:
            return result
        input_ops = tuple(self._producers[id(tensor)] for tensor in inputs)
        op = Op(
            index=len(self.ops),
            name=name,
            ordinal=self._call_counts[name],
            inputs=input_ops,
            shape=tuple(result.shape) if isinstance(result, Tensor) else (),
            in_place=in_place,
            depth=max(input_op.depth for input_op in input_ops) + _LAYER_COUNTS.get(name, 0),
            ancestor_mask=_merge_ancestor_masks(input_ops) | (1 << len(self.ops)),
        )
        self.ops.append(op)
        self._tensors += outputs
        self._producers |= {id(tensor): op for tensor in outputs}
        return result

    def _find_traced_tensors(self, value: Any) -> list[Tensor]:
        return [tensor for tensor in find_tensors(value) if id(tensor) in self._producers]
