"""Runs a user's complete attack, written as a plain function."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from advtransfer.attacks.context import Context, State
from advtransfer.attacks.methods.method import Method
from advtransfer.attacks.return_checks import validate_tensor
from advtransfer.core.errors import InputError
from advtransfer.core.parts import register_part
from advtransfer.core.random_streams import fork_global_rng
from advtransfer.core.tensors import validate_images


@register_part("function")
class Function(Method):
    """A call of `function(model, images, classes, eps=..., **settings)`, which returns the adversarial images.

    The function also receives `targeted` and `norm` if it has those parameters. A targeted attack requires
    `targeted`. The perturbation bound is enforced and the passes are counted, as for any other method.
    """

    function: Callable[..., Any]
    settings: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)

    def move(self, images: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        parameters = inspect.signature(self.function).parameters
        if context.targeted and "targeted" not in parameters:
            raise InputError("The attack function has no parameter 'targeted'. Add it to run a targeted attack.")
        available = {"eps": context.threat.eps, "targeted": context.targeted, "norm": context.threat.get_name()}
        arguments = {key: value for key, value in available.items() if key in parameters} | self.settings
        model = context.engine.make_counting_module(context.pass_counter)
        with fork_global_rng(context.draws.keys):
            result = self.function(model, images.clone(), context.classes.clone(), **arguments)
        adversarial = validate_tensor(result, images.shape, self.function)
        # Values outside [0, 1] are valid here, because the projection follows.
        validate_images(adversarial.clamp(0, 1), "the function's result")
        return adversarial.detach().to(images) - images, state
