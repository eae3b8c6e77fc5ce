"""A torch function mode that keeps a usable gradient through every op of one forward pass.

An activation is a tensor that depends on the input and requires a gradient. A tensor that depends on the input and
is not an activation has one of two counterparts:

- A twin has the same values, and replaces it in later ops. Detached tensors and results of `no_grad` have twins, so
  the model's own code, and any state that it stores, never holds a graph that it did not ask for.
- A proxy approximates an integer, boolean or quantized tensor. It supplies the gradient after a cast back to float.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from advtransfer.engine.bpda.exported_values import ExportedValues
from advtransfer.engine.bpda.gradient_bridges import bridge_gradient, bridge_with_fitted_slope
from advtransfer.engine.bpda.op_calls import OpCall
from advtransfer.engine.bpda.proxy_rules import ProxyRule, find_proxy_rule
from advtransfer.engine.bpda.proxy_table import ProxyTable
from advtransfer.engine.bpda.quantized_ops import is_quantized_op, run_float_equivalent
from advtransfer.engine.tracing.profiling import find_tensors

_FUNCTION_CAUSE = "a custom autograd Function"
_CAST_CAUSE = "a threshold or an integer cast in forward"
_QUANTIZATION_CAUSE = "int8 quantization in forward"
_AUTOGRAD_OPS = ("requires_grad", "grad", "backward", "register_hook")
_TENSOR_ATTRIBUTES = ("data", "grad", "T", "mT", "H", "mH", "real", "imag")
# With predicted classes as indices, these build one-hot vectors.
_ONE_HOT_OPS = ("scatter", "getitem", "index")
_EXPORT_METHODS = ("numpy", "tolist", "__array__", "__dlpack__")
_SCALAR_METHODS = ("item", "__float__", "__int__")
_CONSTRUCTORS = ("tensor", "as_tensor", "asarray", "new_tensor")
_DETACHING_OPS = ("detach", "data", "deepcopy", "tensor", "new_tensor")
# These read only the shape, dtype and device of their first argument, or of their second.
_FACTORY_OPS = ("new", "new_empty", "new_full", "new_ones", "new_zeros", "new_tensor")
_CONVERSION_OPS = ("to", "type_as", "expand_as", "view_as", "reshape_as")


class RepairMode(TorchFunctionMode):
    """Runs each op with its usual values, and connects its result to the input's graph. Use it for one forward pass.

    Its own ops are hidden from other modes, which therefore see the same calls as without it.

    Args:
        inputs: The input of the forward pass, which requires a gradient.
        buffers: The buffers of the model.

    Attributes:
        causes: A description of each kind of repair so far, as keys.
        proxies: The proxies so far.
    """

    def __init__(self, inputs: Tensor, buffers: Iterable[Tensor]) -> None:
        super().__init__()
        self.causes: dict[str, None] = {}
        self._twins = WeakIdKeyDictionary()
        self.proxies = ProxyTable()
        # For each tensor seen so far, whether it derives from an array and may still match an exported activation.
        self._is_imported = WeakIdKeyDictionary(dict.fromkeys([inputs, *buffers], False))
        self._exports = ExportedValues()
        self._last_activation_by_shape = {inputs.shape: inputs}
        # The tensors for which the model's code requested a gradient.
        self._gradient_inputs: list[Tensor] = []

    def resolve_tensor(self, tensor: Tensor) -> Tensor:
        """Return the twin of `tensor`, or `tensor` if it has none."""
        if isinstance(tensor, nn.Parameter):
            return tensor
        if tensor not in self._is_imported:  # no mode sees `torch.from_numpy` or `Function.apply`
            is_function_output = isinstance(tensor.grad_fn, BackwardCFunction)
            self._register_tensor(tensor, is_imported=is_function_output or not tensor.requires_grad)
            # `Variable`, and a Function that returns its argument, give an alias.
            original = self._last_activation_by_shape.get(tensor.shape)
            if original is not None and original.device == tensor.device and original.is_set_to(tensor):
                self._set_twin(tensor, original)
                self.causes[_FUNCTION_CAUSE if is_function_output else "detach in forward"] = None
        return self._twins.get(tensor, tensor)  # type: ignore[no-any-return]

    def override_gradient(self, tensor: Tensor, proxy: Tensor) -> Tensor:
        """Return a copy of `tensor` that later ops differentiate as `proxy`."""
        copy = tensor.detach().clone()
        self._attach_proxy(copy, proxy)
        return copy

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        call = OpCall(func, tuple(args), kwargs or {})
        if call.full_name == "__get__" and call.name not in _TENSOR_ATTRIBUTES:
            return call.run()
        if not call.list_tensors():  # also a change of the gradient mode, which no context may undo
            return self._register_constants(call, call.run())
        if isinstance(destination := call.kwargs.get("out"), Tensor):
            other_kwargs = {key: value for key, value in call.kwargs.items() if key != "out"}
            result = self.__torch_function__(func, types, args, other_kwargs)
            if destination.shape != result.shape:
                destination.resize_(result.shape)
            return self.__torch_function__(Tensor.copy_, types, (destination, result))
        with use_private_ops():
            resolved = call.map_tensors(self.resolve_tensor)
            tensors = _list_value_arguments(resolved)
            has_activation = any(map(_is_activation, tensors))
            has_proxy = any(tensor in self.proxies for tensor in tensors)
        if not (has_activation or has_proxy):
            return self._run_constant_op(call)
        if has_activation and call.name in _DETACHING_OPS:
            return self._run_detaching_op(call, resolved)
        if call.full_name in (*_EXPORT_METHODS, *_SCALAR_METHODS):
            return self._run_export(resolved)
        if has_activation and call.name in _AUTOGRAD_OPS:
            return self._run_autograd_op(call, resolved)
        return self._run_dependent_op(call, resolved, has_proxy)

    def _run_constant_op(self, call: OpCall) -> Any:
        """Run an op that does not depend on the input. Its result requires no gradient, even if the weights do."""
        with torch.inference_mode(False), torch.no_grad():
            return self._register_constants(call, call.run())

    def _register_constants[T](self, call: OpCall, result: T) -> T:
        with use_private_ops():
            is_imported = call.name in _CONSTRUCTORS or any(map(self._is_imported.get, call.list_tensors()))
            for tensor in call.args[:1] if call.is_in_place else find_tensors(result):
                self._register_tensor(tensor, is_imported)
        return result

    def _run_detaching_op(self, call: OpCall, resolved: OpCall) -> Any:
        source = resolved.list_tensors()[-1]
        if call.full_name == "__set__":
            call.run()
            result = call.args[0]
        elif call.is_in_place:
            result = call.args[0]
        else:
            result = call.map_tensors(Tensor.detach).run()
        with use_private_ops():
            self._is_imported[result] = False
            if _is_activation(source):
                self.causes[f"{'.data' if call.name == 'data' else call.name} in forward"] = None
                if call.name in ("detach", "data"):
                    self._set_twin(result, source)
                else:
                    self._attach_proxy(result, source)
        return result

    def _run_autograd_op(self, call: OpCall, resolved: OpCall) -> Any:
        """Ignore a gradient hook, and let the model compute its own gradients without freeing the graph."""
        if call.name == "register_hook":
            self.causes["a gradient hook in forward"] = None
            return torch.empty(0, requires_grad=True).register_hook(call.args[1])
        if call.name == "requires_grad":
            with use_private_ops():
                twin = resolved.args[0].clone()
                twin.retain_grad()
            self._set_twin(call.args[0], twin)
            self._gradient_inputs.append(twin)
            return call.args[0]
        if call.name == "backward":
            resolved = replace(resolved, kwargs=resolved.kwargs | {"inputs": self._gradient_inputs})
        if call.full_name in ("grad", "backward"):
            resolved = replace(resolved, kwargs=resolved.kwargs | {"retain_graph": True})
        return resolved.run()

    def _run_export(self, resolved: OpCall) -> Any:
        if resolved.full_name in _EXPORT_METHODS:
            with use_private_ops():
                self._exports.add_activation(self.proxies.convert_to_float(resolved.args[0]))
        return resolved.map_tensors(Tensor.detach).run()

    def _run_dependent_op(self, call: OpCall, resolved: OpCall, has_proxy: bool) -> Any:
        """Run an op on activations or on tensors with proxies, and return what the model's code receives."""
        is_grad_disabled = not torch.is_grad_enabled()
        if is_grad_disabled:
            is_in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
            self.causes[_FUNCTION_CAUSE if is_in_function else "a no_grad or inference_mode block"] = None
        with use_private_ops():
            if call.is_in_place and not resolved.args[0].requires_grad and _is_continuous(resolved.args[0]):
                resolved = resolved.replace_first_argument(self._make_writable_twin(call.args[0]))
            rule = find_proxy_rule(resolved)
            needs_proxy = rule is not None or has_proxy or is_quantized_op(call)
            operands = self.proxies.convert_operands(resolved) if needs_proxy else resolved
        with torch.inference_mode(False), torch.enable_grad():
            result = (resolved if rule is None else resolved.map_tensors(Tensor.detach)).run()
        with use_private_ops():
            outputs = [resolved.args[0]] if call.is_in_place else find_tensors(result)
            proxies = self._compute_proxies(resolved, operands, outputs, rule) if needs_proxy and outputs else []
            visible_outputs = {
                id(output): self._publish_output(resolved, output, proxy, is_grad_disabled)
                for output, proxy in zip_longest(outputs, proxies)
            }
            if call.is_in_place:
                return None if result is None else call.args[0]
            if isinstance(result, Tensor):
                return visible_outputs[id(result)]
            if outputs and isinstance(result, list | tuple):
                return type(result)([visible_outputs.get(id(item), item) for item in result])
            return result

    def _make_writable_twin(self, tensor: Tensor) -> Tensor:
        """Return an alias of a constant `tensor`, such as a buffer, that can join the graph in its place."""
        base = tensor if tensor._base is None else tensor._base
        if not self.resolve_tensor(base).requires_grad:
            self._set_twin(base, base.detach())
        twin = self.resolve_tensor(base)
        if base is not tensor:
            twin = twin.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            self._set_twin(tensor, twin)
        return twin

    def _compute_proxies(
        self, call: OpCall, operands: OpCall, outputs: list[Tensor], rule: ProxyRule | None
    ) -> Sequence[Tensor | None]:
        """Return a proxy or None for each of `outputs`, and record the cause if the gradient depends on it."""
        proxies: Sequence[Tensor | None]
        if rule is not None:
            proxies, cause = [rule(operands)], f"torch.{call.name} in forward"
        elif is_quantized_op(call):
            proxies, cause = [run_float_equivalent(operands)], _QUANTIZATION_CAUSE
        else:
            proxies = self.proxies.compute_proxies(call, operands, outputs)
            scores = self._last_activation_by_shape.get(outputs[0].shape)
            if proxies[0] is None and scores is not None and not outputs[0].requires_grad and call.name in _ONE_HOT_OPS:
                proxies = [bridge_with_fitted_slope(outputs[0].float(), scores)]
            is_quantized = any(tensor.is_quantized for tensor in call.list_tensors())
            cause = _QUANTIZATION_CAUSE if is_quantized else _CAST_CAUSE
        if proxies[0] is not None and _is_continuous(outputs[0]):
            self.causes[cause] = None
        return proxies

    def _publish_output(self, call: OpCall, output: Tensor, proxy: Tensor | None, is_grad_disabled: bool) -> Tensor:
        """Connect `output` to the graph, and return the tensor that the model's code receives for it."""
        if not _is_continuous(output):
            output = output.detach() if output.requires_grad else output
            proxy = self._find_cast_source(call, output) if proxy is None else proxy
            if proxy is not None and proxy.requires_grad:
                self.proxies[output] = proxy
        elif proxy is not None and proxy.requires_grad:
            bridged = bridge_gradient(output, proxy)
            output = output.copy_(bridged) if call.is_in_place else bridged
        self._is_imported[output] = False
        if not _is_activation(output):
            return output
        self._last_activation_by_shape[output.shape] = output
        if call.is_in_place or not is_grad_disabled:
            return output
        detached = output.detach()
        self._set_twin(detached, output)
        return detached

    def _find_cast_source(self, call: OpCall, output: Tensor) -> Tensor | None:
        """Return the activation that `output` approximates as a cast, or as the index of a quantization level."""
        if output.dtype == torch.bool or "sort" in call.name:
            return None
        argument = call.list_tensors()[0]
        is_cast = _is_activation(argument) and argument.shape == output.shape
        source = argument if is_cast else self._last_activation_by_shape.get(output.shape)
        # A proxy without a gradient marks predicted classes as dependent on the input.
        is_prediction = source is None and call.name in ("argmax", "max")
        return torch.zeros((), device=output.device, requires_grad=True) if is_prediction else source

    def _register_tensor(self, tensor: Tensor, is_imported: bool) -> None:
        """Record a tensor without a known dependence on the input, and match it to an export if it `is_imported`."""
        is_imported = is_imported and bool(self._exports)
        source = self._exports.find_source(tensor) if is_imported else None
        self._is_imported[tensor] = is_imported and source is None
        if source is not None:
            self.causes["a conversion to NumPy, PIL or a list in forward"] = None
            self._attach_proxy(tensor, bridge_with_fitted_slope(tensor.float(), source))

    def _attach_proxy(self, tensor: Tensor, proxy: Tensor) -> None:
        if _is_continuous(tensor):
            self._set_twin(tensor, bridge_gradient(tensor, proxy))
        else:
            self.proxies[tensor] = proxy

    def _set_twin(self, tensor: Tensor, twin: Tensor) -> None:
        self._twins[tensor] = twin
        self._is_imported[tensor] = self._is_imported[twin] = False


@contextmanager
def use_private_ops() -> Iterator[None]:
    """Enable gradients, and hide ops from all torch function modes, until the context exits."""
    with DisableTorchFunction(), torch.inference_mode(False), torch.enable_grad():
        yield


def _list_value_arguments(call: OpCall) -> list[Tensor]:
    """Return the tensors whose values `call` reads."""
    tensors = call.list_tensors()
    if call.name.endswith("_like") or call.name in _FACTORY_OPS:
        return tensors[1:]
    return tensors[:1] if call.name in _CONVERSION_OPS else tensors


def _is_activation(tensor: Tensor) -> bool:
    return tensor.requires_grad and not isinstance(tensor, nn.Parameter)


def _is_continuous(tensor: Tensor) -> bool:
    """Return whether the dtype of `tensor` can hold a gradient. In 8-bit floats, gradients underflow."""
    return (tensor.is_floating_point() and tensor.element_size() > 1) or tensor.is_complex()
