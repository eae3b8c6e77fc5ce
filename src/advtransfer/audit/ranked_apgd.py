"""The audit's gradient attack: APGD runs of increasing length, on the images and classes that are closest to success.

The idea of ranking by the margin that a short run reached is that of Gao et al. (2022, arXiv:2206.07314).
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from advtransfer.attacks import Apgd, Ascent, Context, Margin, Method, State, View
from advtransfer.attacks.methods.apgd import merge_results, rank_rivals
from advtransfer.attacks.methods.search import SearchResult, confirm_successes
from advtransfer.core.parts import register_part
from advtransfer.core.settings import OneOrMany
from advtransfer.results.audit_checks import MAX_EXTENSION_COUNT

_RIVAL_COUNT = 9
_CROSS_ENTROPY_STEPS = 10
# The steps of each round of targeted runs, and its slack: a pair of an image and a rival class takes part if that
# much more than the margin decrease that it has reached would be a success. The first round takes all pairs,
# and the last ones are long restarts, which escape local optima better than more short ones.
_ROUNDS = ((3, torch.inf), (20, 0.35), (100, 0.08), (100, 0.04), (200, 0.025), (300, 0.012))
# An image's slack also grows by this multiple of the relative gain of its latest round.
_GAIN_FACTOR = 2.0
_FIRST_EXTENSION_STEPS = 400
# The mean passes per image without views, for progress bars and cost estimates. Survivors take more.
_TYPICAL_PASSES = 70


@register_part("ranked-apgd", selectable=False)
class RankedApgd(Method):
    """One step is the whole attack, which is untargeted.

    Args:
        views: The defense, and the samples of EOT or of a smoothed gradient.
        stop_early: Whether to stop at an image's first success. Otherwise the run is completed, so that the example
            lies far enough beyond the decision boundary for a random model's other draws.
    """

    views: OneOrMany[View] = ()
    stop_early: bool = True

    def count_passes(self, model_count: int) -> int:
        return _TYPICAL_PASSES * Ascent(views=self.views).count_passes(model_count)

    def move(self, images: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        untargeted = Apgd(ascent=Ascent(views=self.views), stop_early=self.stop_early)
        result = untargeted.search(images, _CROSS_ENTROPY_STEPS, context.derive_context("cross-entropy"))
        is_broken = confirm_successes(result.images, result.margins <= 0, context)
        (indices,) = torch.nonzero(~is_broken, as_tuple=True)
        if len(indices):
            targeted = Apgd(ascent=Ascent(views=self.views, loss=Margin()), stop_early=self.stop_early)
            survivors = result.select_rows(indices)
            _RivalSchedule.create(targeted, survivors, context.select_images(indices)).run_rounds()
            result.images[indices] = survivors.images
        return result.images - images, state


@dataclass
class _RivalSchedule:
    """The targeted runs on N images. A pair is an image and one of its R rival classes."""

    method: Apgd
    context: Context
    # The best point of each image, updated in place.
    result: SearchResult
    # (N, R): each pair's class, its logit difference on the clean image, and the lowest one reached.
    rival_classes: Tensor
    clean_gaps: Tensor
    gaps: Tensor
    # (N,): whether a success has been confirmed, and the relative gain of the latest round.
    is_broken: Tensor
    gains: Tensor

    @classmethod
    def create(cls, method: Apgd, result: SearchResult, context: Context) -> "_RivalSchedule":
        _, _, logits = method.ascent.gradient.evaluate(context.clean, context)
        rival_classes = rank_rivals(logits, _RIVAL_COUNT, context)
        gaps = logits.gather(1, context.classes[:, None]) - logits.gather(1, rival_classes)
        gains = torch.zeros_like(result.margins)
        return cls(method, context, result, rival_classes, gaps, gaps.clone(), gains != 0, gains)

    def run_rounds(self) -> None:
        for round_index, (step_count, slack) in enumerate(_ROUNDS):
            is_selected = self._select_pairs(slack) if round_index else torch.ones_like(self.gaps, dtype=torch.bool)
            if round_index == 1:  # every image gets a longer run, which measures what more steps gain
                is_selected |= self.gaps == self.gaps.amin(1, keepdim=True)
            self._run_round(round_index, step_count, is_selected)
        for extension_index in range(MAX_EXTENSION_COUNT + 1):
            is_selected = self._select_pairs(0) & (self.gaps > 0) & ~self.is_broken[:, None]
            self.context.pass_counter.record_extensions(self.context.source_image_indices[is_selected.any(1).cpu()])
            if extension_index < MAX_EXTENSION_COUNT:
                self._run_round(len(_ROUNDS) + extension_index, _FIRST_EXTENSION_STEPS << extension_index, is_selected)

    def _select_pairs(self, slack: float) -> Tensor:
        return self.gaps < (slack + _GAIN_FACTOR * self.gains[:, None]) * (self.clean_gaps - self.gaps)

    def _run_round(self, round_index: int, step_count: int, is_selected: Tensor) -> None:
        """Run the selected pairs in full batches: each image's closest rival first, then its second, and so on."""
        previous_gaps = self.gaps.clone()
        ranked_columns = self.gaps.argsort(dim=1, stable=True)
        ranks, indices = torch.nonzero(is_selected.gather(1, ranked_columns).T, as_tuple=True)
        pairs = torch.stack([indices, ranked_columns[indices, ranks]], 1)
        batch_size = max(len(self.gaps), self.context.engine.surrogates[0].batch_size)
        while len(pairs := pairs[~self.is_broken[pairs[:, 0]]]):
            self._run_pairs(round_index, step_count, pairs[:batch_size, 0], pairs[:batch_size, 1])
            pairs = pairs[batch_size:]
        if round_index:
            gains = (previous_gaps - self.gaps) / (self.clean_gaps - self.gaps)
            self.gains = gains.nan_to_num(0).amax(1)

    def _run_pairs(self, round_index: int, step_count: int, indices: Tensor, columns: Tensor) -> None:
        """Run APGD from a random start on the images `indices`, each toward the rival in its entry of `columns`."""
        context = self.context.select_images(indices)
        rng = context.draws.fold_in(round_index).fold_in_per_row(range(len(indices)), columns.tolist())
        context = replace(context, draws=rng, rival_classes=self.rival_classes[indices, columns])
        run = self.method.search(context.sample_start(), step_count, context)
        self.gaps[indices, columns] = self.gaps[indices, columns].minimum(-run.losses)
        is_confirmed = confirm_successes(run.images, run.margins <= 0, context)
        self.is_broken[indices[is_confirmed]] = True
        # A confirmed success replaces any point whose lower margin the victim did not confirm.
        run.margins[is_confirmed] = -torch.inf
        for column in columns.unique():  # the indices of one merge must be distinct
            is_column = columns == column
            merge_results(self.result, run.select_rows(is_column), indices[is_column])
