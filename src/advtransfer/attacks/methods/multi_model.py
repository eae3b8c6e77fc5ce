"""Methods that wrap a base method and run it on subsets of the surrogates."""

from abc import ABC
from collections.abc import Callable
from typing import ClassVar, Self, cast

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from advtransfer.attacks.context import Context, State
from advtransfer.attacks.loop import run_projected_steps, run_steps
from advtransfer.attacks.methods.ascent import Ascent
from advtransfer.attacks.methods.method import Method
from advtransfer.attacks.methods.search import Search
from advtransfer.attacks.norms import normalize_l2, normalize_mean_abs
from advtransfer.attacks.return_checks import validate_tensor_and_state
from advtransfer.attacks.step_sizes import StepSize, resolve_step_size
from advtransfer.attacks.threats import Linf, Threat
from advtransfer.core.errors import InputError
from advtransfer.core.parts import register_part
from advtransfer.core.sizes import MAX_COUNT, Count
from advtransfer.engine.gradients import GradientEngine


class MultiModelMethod(Method, ABC):
    """Base class of methods that wrap the method `base` and need at least two surrogates.

    Attributes:
        display_name: The method's name in error messages.
    """

    display_name: ClassVar[str]
    base: Method

    @model_validator(mode="after")
    def _validate_base(self) -> Self:
        if isinstance(self.base, MultiModelMethod):
            raise InputError(
                f"{self.display_name} cannot wrap {self.base.display_name}, because it runs its base on a single "
                "surrogate. Use a single-model base such as mi-fgsm."
            )
        if isinstance(self.base, Search):
            raise InputError(
                f"{self.display_name} cannot wrap method '{self.base.get_name()}', which has no single step. "
                "Use a base such as mi-fgsm."
            )
        if self.base.count_passes(1) is None:
            raise InputError(
                f"{self.display_name} cannot wrap method '{self.base.get_name()}', whose passes per step are unknown. "
                "Use a base that implements count_passes."
            )
        return self

    def check_setup(self, model_count: int, threat: Threat) -> None:
        if model_count < 2:
            raise InputError(
                f"{self.display_name} requires at least two surrogates, got {model_count}. "
                "Pass a list in Python, or a+b+c on the command line."
            )
        self.base.check_setup(model_count, threat)

    def check_surrogates(self, engine: GradientEngine) -> None:
        self.base.check_surrogates(engine)

    def count_setup_passes(self, model_count: int) -> int:
        return self.base.count_setup_passes(model_count)

    def prepare(self, context: Context) -> Context:
        return self.base.prepare(context)

    def map_ascent(self, transform: Callable[[Ascent], Ascent]) -> Method:
        return self.replace(base=self.base.map_ascent(transform))


@register_part("meta-gradient")
class MetaGradient(MultiModelMethod):
    """One MGAA task: meta-train steps on some surrogates, then a meta-test step on another. Only the last is kept.

    Meta-train, meta-test and all tasks share one state, and therefore one momentum buffer.

    Args:
        inner_steps: The number of meta-train steps.
        inner_step_size: Defaults to 1/255 under L-inf. Under L2 it defaults to eps/16, the paper's ratio.
        train_models: The number of meta-train surrogates. Defaults to 5, or to all but one if there are fewer than 6.
    """

    display_name = "MGAA"
    inner_steps: int = Field(5, ge=0, le=MAX_COUNT)
    inner_step_size: StepSize | None = None
    train_models: PositiveInt | None = None

    def count_passes(self, model_count: int) -> int | None:
        train_passes = self.base.count_passes(self._count_train_models(model_count))
        test_passes = self.base.count_passes(1)
        if train_passes is None or test_passes is None:
            return None
        return self.inner_steps * train_passes + test_passes

    def check_setup(self, model_count: int, threat: Threat) -> None:
        super().check_setup(model_count, threat)
        if self._count_train_models(model_count) >= model_count:
            raise InputError(
                f"train_models={self.train_models} leaves none of the {model_count} surrogates for meta-test. "
                f"Use at most {model_count - 1}."
            )
        self._resolve_inner_step_size(threat)

    def move(self, images: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        model_ranks = context.draws.fold_in("task").uniform(context.model_count).argsort(1).argsort(1)
        train_count = self._count_train_models(context.model_count)
        train_context = context.derive_context(
            "train", model_mask=model_ranks < train_count, step_size=self._resolve_inner_step_size(context.threat)
        )
        # Meta-train is clamped to the pixel range only, so that outward steps stay possible on the eps boundary.
        train_images, state = run_steps(
            self.base.move, lambda points: points.clamp_(0, 1), images, state, self.inner_steps, train_context
        )
        test_context = context.derive_context("test", model_mask=model_ranks == train_count)
        result = self.base.move(train_images, state, test_context)
        return validate_tensor_and_state(result, images.shape, self.base.move)

    def _count_train_models(self, model_count: int) -> int:
        return self.train_models or min(5, model_count - 1)

    def _resolve_inner_step_size(self, threat: Threat) -> float:
        default = 1 / 255 if isinstance(threat, Linf) else "eps/16"
        return resolve_step_size(self.inner_step_size or default, threat)


class InnerLoopMethod(MultiModelMethod, ABC):
    """Base class of methods that compute a direction in an inner loop and pass it to the updates of `base`."""

    @model_validator(mode="after")
    def _validate_gradient_base(self) -> Self:
        if not isinstance(self.base, Ascent) or not self.base.count_passes(1):
            raise InputError(f"{self.display_name} requires a base that takes plain gradient steps, such as mi-fgsm.")
        return self

    @property
    def base_ascent(self) -> Ascent:
        return cast(Ascent, self.base)


@register_part("reduced-variance")
class ReducedVariance(InnerLoopMethod):
    """Inner steps on randomly sampled surrogates, with the ensemble gradient as control variate (SVRE).

    Args:
        rounds: The number of inner steps per surrogate.
        inner_decay: The momentum decay of the inner loop.
    """

    display_name = "SVRE"
    rounds: Count = 4
    inner_decay: NonNegativeFloat = 1.0

    def count_passes(self, model_count: int) -> int:
        return self.base_ascent.count_passes(model_count) * (1 + 2 * self.rounds)

    def move(self, images: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        ascent = self.base_ascent
        ensemble_direction, next_state = ascent.compute_direction(images, state, context)

        def compute_inner_step(points: Tensor, inner_state: State, step_context: Context) -> tuple[Tensor, State]:
            model_indices = (step_context.draws.fold_in("model").uniform(1) * context.model_count).long()
            # Both gradients use the same random streams, so that the noise of the views cancels too.
            model_context = step_context.select_model(model_indices)
            inner_direction, _ = ascent.compute_direction(points, state, model_context.derive_context())
            outer_direction, _ = ascent.compute_direction(images, state, model_context.derive_context())
            direction = normalize_mean_abs(inner_direction - outer_direction + ensemble_direction)
            momentum = self.inner_decay * inner_state.get("momentum", 0) + direction
            return context.step_size * context.threat.compute_steepest_step(momentum), {"momentum": momentum}

        step_count = self.rounds * context.model_count
        _, inner_state = run_projected_steps(
            compute_inner_step, images, {}, step_count, context.derive_context("inner")
        )
        return ascent.apply_updates(inner_state["momentum"], next_state, context)


@register_part("common-weakness")
class CommonWeakness(InnerLoopMethod):
    """A small descent step on the ensemble, then a large ascent step on each surrogate in order (CWA).

    Args:
        back_step: The size of the descent step.
        inner_step: The size of each ascent step. It is an L2 norm under every threat model.
        inner_decay: The momentum decay of the inner loop.
    """

    display_name = "CWA"
    back_step: StepSize = "eps/15"
    inner_step: PositiveFloat = 250.0
    inner_decay: NonNegativeFloat = 1.0

    def count_passes(self, model_count: int) -> int:
        return 2 * self.base_ascent.count_passes(model_count)

    def move(self, images: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        ascent, threat = self.base_ascent, context.threat
        ensemble_direction, state = ascent.compute_direction(images, state, context)
        descent_step = resolve_step_size(self.back_step, threat) * threat.compute_steepest_step(ensemble_direction)
        start_images = threat.project(images - descent_step, context.clean)
        model_indices = iter(range(context.model_count))

        def compute_inner_step(points: Tensor, state: State, step_context: Context) -> tuple[Tensor, State]:
            direction, state = ascent.compute_direction(points, state, step_context.select_model(next(model_indices)))
            momentum = self.inner_decay * state.get("inner_momentum", 0) + normalize_l2(direction)
            return self.inner_step * momentum, {**state, "inner_momentum": momentum}

        end_images, state = run_projected_steps(
            compute_inner_step, start_images, state, context.model_count, context.derive_context("inner")
        )
        return ascent.apply_updates(end_images - images, state, context)
