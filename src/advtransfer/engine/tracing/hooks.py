"""Op hooks: functions that replace single operations during one forward pass, without modifying the model.

A hook is called as `hook(run_op, *args, **kwargs)` instead of the operation, with the operation's arguments, and
returns the output. `run_op(*args, **kwargs)` computes the original operation, and never modifies its arguments: for
an in-place op, the hook's result is copied into the first argument afterward. If an op has several hooks, each later
hook wraps the earlier ones, which it calls through `run_op`.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from advtransfer.core.errors import InputError
from advtransfer.engine.tracing.graph import Op, get_op_name

# The type of a hook's first argument, `run_op`.
OpFunction = Callable[..., Tensor]
OpHook = Callable[..., Any]
# The return type of `Edit.taps`.
OpHooks = Iterable[tuple[Op, OpHook]]


@dataclass(frozen=True)
class HookPlan:
    """The modifications of one forward and backward pass. The default is an unmodified pass.

    Attributes:
        hooks: (op, hook) pairs. The ops must come from the op graph of the model that runs.
        forward_end: An op at which the forward pass stops, and a function that maps its output to (N, 1) scores,
            which replace the logits.
        backward_end: An op at whose output the backward pass stops, instead of at the input.
    """

    hooks: OpHooks = ()
    forward_end: tuple[Op, Callable[[Tensor], Tensor]] | None = None
    backward_end: Op | None = None

    @property
    def is_empty(self) -> bool:
        """Whether the plan leaves the pass unmodified."""
        return not (self.hooks or self.forward_end or self.backward_end)


def run_with_hooks(model: Callable[[Tensor], Tensor], batch: Tensor, plan: HookPlan) -> tuple[Tensor, Tensor]:
    """Call `model` on `batch` with the modifications of `plan`.

    Returns:
        The logits, or the scores of `plan.forward_end`; and the tensor to differentiate with respect to: `batch`, or
        the output of `plan.backward_end`.

    Raises:
        InputError: If the forward pass finishes without executing a hooked op.
    """
    hooks = list(plan.hooks)
    gradient_source = batch

    def record_gradient_source(output: Tensor) -> Tensor:
        nonlocal gradient_source
        gradient_source = output
        return output.clone()  # the next op may be in place

    def stop_forward_pass(compute_scores: Callable[[Tensor], Tensor], output: Tensor) -> Tensor:
        raise _StopForward(compute_scores(output))

    if plan.backward_end:
        hooks.append((plan.backward_end, make_output_hook(record_gradient_source)))
    if plan.forward_end:
        last_op, compute_scores = plan.forward_end
        hooks.append((last_op, make_output_hook(partial(stop_forward_pass, compute_scores))))
    if not hooks:
        return model(batch), batch
    try:
        with _HookMode(hooks) as hook_mode:
            logits = model(batch)
    except _StopForward as stop:
        return stop.scores, gradient_source
    if hook_mode.pending_hooks:
        name, ordinal = next(iter(hook_mode.pending_hooks))
        raise InputError(
            f"The hook on call {ordinal} of '{name}' never fired, because the surrogate's operations differ between "
            "calls. Use a surrogate without input-dependent control flow, or an attack without edits or feature losses."
        )
    return logits, gradient_source


def make_output_hook(transform: Callable[[Tensor], Tensor]) -> OpHook:
    """Return an op hook that runs the operation unchanged and applies `transform` to its output.

    Args:
        transform: Maps the output for the whole batch to a tensor of the same shape, dtype and device. Autograd
            differentiates through it. It must not modify its argument in place.

    Example:
        `make_output_hook(Tensor.detach)` stops the gradient at an op.
    """

    def transform_output(run_op: OpFunction, *args: Any, **kwargs: Any) -> Tensor:
        return transform(run_op(*args, **kwargs))

    return transform_output


def attach_gradient_hook(tensor: Tensor, transform: Callable[[Tensor], Tensor | None]) -> Tensor:
    """Return a copy of `tensor` whose gradient passes through `transform` in the backward pass.

    Other uses of `tensor` keep their gradient. If `tensor` requires no gradient, `transform` is never called.

    Args:
        tensor: An input or output of a hooked op.
        transform: Maps the gradient to a tensor of the same shape and dtype, or to None to leave it unchanged. The
            engine rescales each row for the backward pass, so only magnitudes within a row are comparable.

    Example:
        `make_output_hook(lambda output: attach_gradient_hook(output, lambda gradient: 0.2 * gradient))` scales the
        gradient at an op and leaves the logits unchanged.
    """
    tensor_copy = tensor.clone()
    if tensor_copy.requires_grad:
        tensor_copy.register_hook(transform)
    return tensor_copy


class _StopForward(BaseException):
    """Ends a forward pass early. It is not an `Exception`, which the model's code might catch."""

    def __init__(self, scores: Tensor) -> None:
        super().__init__()
        self.scores = scores


class _HookMode(TorchFunctionMode):
    """Matches each call to an op by name and ordinal, and runs that op's hooks."""

    def __init__(self, hooks: OpHooks) -> None:
        super().__init__()
        self.pending_hooks: dict[tuple[str, int], list[tuple[Op, OpHook]]] = {}
        for op, hook in hooks:
            self.pending_hooks.setdefault((op.name, op.ordinal), []).append((op, hook))
        self._call_counts: Counter[str] = Counter()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = get_op_name(func)
        self._call_counts[name] += 1
        hooks = self.pending_hooks.pop((name, self._call_counts[name]), None)
        if hooks is None:
            return func(*args, **kwargs)
        op, _ = hooks[0]
        run_op: OpFunction = partial(_run_out_of_place, func) if op.in_place else func
        for _, hook in hooks:
            run_op = partial(hook, run_op)
        output = run_op(*args, **kwargs)
        return args[0].copy_(output) if op.in_place else output


def _run_out_of_place(in_place_function: OpFunction, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    return in_place_function(tensor.clone(), *args, **kwargs)
