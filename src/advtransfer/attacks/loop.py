"""The loop of every attack: compute a step, add it, project."""

from collections.abc import Callable

from torch import Tensor

from advtransfer.attacks.context import Context, State
from advtransfer.attacks.return_checks import validate_tensor_and_state

# (images, state, context) -> (change to the images, next state), like `Method.move`.
StepFunction = Callable[[Tensor, State, Context], tuple[Tensor, State]]


def run_steps(
    compute_step: StepFunction,
    project: Callable[[Tensor], Tensor],
    images: Tensor,
    state: State,
    step_count: int,
    context: Context,
) -> tuple[Tensor, State]:
    """Return the images and the state after `step_count` steps, each with its own random streams."""
    for step_index in range(step_count):
        result = compute_step(images, state, context.derive_context(step_index))
        change, state = validate_tensor_and_state(result, images.shape, compute_step)
        images = project(images + change)
    return images, state


def run_projected_steps(
    compute_step: StepFunction, images: Tensor, state: State, step_count: int, context: Context
) -> tuple[Tensor, State]:
    """Call `run_steps` with the projection onto the perturbation bound and the pixel range."""

    def project_images(points: Tensor) -> Tensor:
        return context.threat.project(points, context.clean)

    return run_steps(compute_step, project_images, images, state, step_count, context)
