"""The edit of CFM, which mixes other images' features into the surrogate's."""

from functools import partial

import torch
from pydantic import Field
from torch import Tensor

from advtransfer.attacks.edits.edit import Edit
from advtransfer.attacks.photo_bank import load_photo_bank, sample_photo_indices
from advtransfer.core.parts import register_part
from advtransfer.core.random_streams import RandomStreams
from advtransfer.core.tensors import copy_to_device
from advtransfer.engine.surrogate import SurrogateRunner
from advtransfer.engine.tracing.graph import Op
from advtransfer.engine.tracing.hooks import OpHooks, make_output_hook
from advtransfer.engine.tracing.profiling import WEIGHTED_OPS


@register_part("feature-mix")
class FeatureMix(Edit):
    """Channelwise mixup of deep features with those of an image from the photo bank (CFM).

    Args:
        probability: The probability that a layer is mixed, per row and pass.
        ratio: The maximum weight of the other image in a channel.
    """

    requirement = "linear layers, or convolutions at no more than a quarter of the image height"
    probability: float = Field(default=0.1, gt=0, le=1)
    ratio: float = Field(default=0.75, gt=0, le=1)

    def taps(self, surrogate: SurrogateRunner, rng: RandomStreams) -> OpHooks:
        graph = surrogate.wiring
        layers = [
            op
            for op in graph.find_ops(*WEIGHTED_OPS)
            if op.is_batch_first and (op.name == "linear" or op.output_height <= graph.image_height // 4)
        ]
        bank_features = surrogate.get_cached("bank", partial(_compute_bank_features, surrogate, layers))
        mix_mask = rng.uniform(len(layers)) < self.probability
        for layer_index, op in enumerate(layers):
            row_indices = mix_mask[:, layer_index].nonzero().flatten()
            mix_features = partial(self._mix_features, bank_features[layer_index], row_indices, rng, layer_index)
            yield op, make_output_hook(mix_features)

    def _mix_features(
        self, bank_features: Tensor, row_indices: Tensor, rng: RandomStreams, layer_index: int, output: Tensor
    ) -> Tensor:
        if not len(row_indices):
            return output
        row_rng = RandomStreams(tuple(rng.keys[index] for index in row_indices.tolist())).fold_in(layer_index)
        spatial_shape = (1,) * (output.ndim - 2)
        ratios = (self.ratio * row_rng.uniform(output.shape[1])).view(len(row_indices), -1, *spatial_shape)
        photo_indices = copy_to_device(output, sample_photo_indices(row_rng))
        row_indices = copy_to_device(output, row_indices)
        mixed = output[row_indices].lerp(bank_features[photo_indices], copy_to_device(output, ratios))
        return output.index_copy(0, row_indices, mixed)


def _compute_bank_features(surrogate: SurrogateRunner, layers: list[Op]) -> list[Tensor]:
    """Return the output of each of `layers` for all images of the photo bank."""
    photos = load_photo_bank(surrogate.image_shape).to(torch.promote_types(surrogate.dtype, torch.float32))
    batch_outputs = [surrogate.compute_op_outputs(batch, layers) for batch in photos.split(surrogate.batch_size)]
    return [torch.cat(layer_outputs) for layer_outputs in zip(*batch_outputs, strict=True)]
