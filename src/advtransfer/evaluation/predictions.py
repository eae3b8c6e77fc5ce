"""A victim's logits and predicted classes, with or without a defense."""

from collections.abc import Sequence
from itertools import count

import torch
from torch import Tensor

from advtransfer.core.random_streams import RandomStreams
from advtransfer.defenses.transforms import Defense
from advtransfer.engine.tracing.model_state import fork_all_rngs
from advtransfer.engine.victim import VictimRunner
from advtransfer.models.label_outputs import LABEL_LOGIT
from advtransfer.results.rates import ABSTAINED, NO_PREDICTION


def compute_victim_logits(
    runner: VictimRunner, defense: Defense | None, images: Tensor, ids: Sequence[object], seeds_each_image: bool = True
) -> Tensor:
    """Return float32 logits (N, classes) for `images` (N, C, H, W).

    `ids` seed a randomized defense or model, so a clean image and its adversarial versions get the same random values.
    Without `seeds_each_image`, a random model is seeded once for all of `ids`, which lets it run in batches.
    """
    call_indices = count()

    def run_victim(batch: Tensor) -> Tensor:
        call_index = next(call_indices)
        # A defense that changes the number of rows leaves no id per row.
        has_row_ids = seeds_each_image and len(batch) == len(ids)
        return runner(batch, [f"{image_id}\0{call_index}" for image_id in ids] if has_row_ids else ())

    with fork_all_rngs(list(ids)):
        if defense is None or len(images) == 0:
            return run_victim(images)
        return defense.compute_logits(run_victim, images, RandomStreams.from_image_ids(0, ids).fold_in("defense"))


def compute_predictions(logits: Tensor) -> Tensor:
    """Return int64 classes (N,) for `logits` (N, classes).

    A row that is entirely -inf is a defense's abstention and gives ABSTAINED. A row with NaN or +inf gives
    NO_PREDICTION.
    """
    max_logits = logits.amax(1)
    sentinels = torch.where(max_logits == -torch.inf, ABSTAINED, NO_PREDICTION)
    return torch.where(max_logits.isfinite(), logits.argmax(1), sentinels)


def compute_top5(logits: Tensor) -> list[list[int]]:
    """Return up to five classes per image, by descending logit, with NO_PREDICTION for a non-finite logit."""
    top_logits, top_classes = logits.topk(min(5, logits.shape[1]))
    is_unranked = (top_logits[:, :1] == LABEL_LOGIT) & (top_logits == 0)  # a model that returns only labels
    return torch.where(top_logits.isfinite() & ~is_unranked, top_classes, NO_PREDICTION).tolist()
