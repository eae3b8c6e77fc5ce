"""Parts that only the search uses. A search space names them as `candidates.ClassName`."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from advtransfer.attacks import Ascent, Loss, Update, View


class BlockNoise(View):
    """Adds Gaussian noise that is constant within square blocks. Its sigma is uniform up to `max_sigma` times eps."""

    max_sigma: float = 2.0
    block_size: int = 1

    def apply(self, batch, view_index, rng):
        noise = rng.normal_like(batch[:, :, :: self.block_size, :: self.block_size])
        sigma = rng.fold_in("strength").uniform(1) * self.max_sigma * rng.context.pixel_eps
        return batch.addcmul(F.interpolate(noise, batch.shape[2:]), sigma.view(-1, 1, 1, 1).to(batch))


class PerturbationScaling(View):
    """Scales the perturbation in each cell of a square grid by a random factor in [`min_scale`, 1]."""

    min_scale: float = 0.3
    grid_size: int = 1

    def apply(self, batch, view_index, rng):
        uniform = rng.uniform(self.grid_size**2).view(-1, 1, self.grid_size, self.grid_size)
        scales = self.min_scale + (1 - self.min_scale) * uniform
        clean = rng.context.clean[rng.image_indices]
        return clean.lerp(batch, F.interpolate(scales.to(batch), batch.shape[2:]))


class ColorGain(View):
    """Scales pixels around `pivot` by a random gain in [`min_gain`, 1], varied per channel by `channel_jitter`."""

    min_gain: float = 0.4
    channel_jitter: float = 0.0
    pivot: float = 0.0

    def apply(self, batch, view_index, rng):
        image_gains = self.min_gain ** rng.uniform(1)
        channel_gains = 1 + self.channel_jitter * (2 * rng.fold_in("hue").uniform(batch.shape[1]) - 1)
        gains = (image_gains * channel_gains)[..., None, None].to(batch)
        return self.pivot + (batch - self.pivot) * gains


class SignedPower(Update):
    """Raises the magnitude of each element to `exponent`, and keeps its sign."""

    exponent: float = 0.5

    def apply(self, direction, state, context):
        return direction.abs().pow(self.exponent).copysign(direction), state


class ChannelMeanBlend(Update):
    """Interpolates between the direction and its mean over the channels. A negative `weight` extrapolates."""

    weight: float = 0.5

    def apply(self, direction, state, context):
        return direction.lerp(direction.mean(1, keepdim=True), self.weight), state


class SoftMargin(Loss):
    """The log-sum-exp of the other classes' logits at `temperature`, minus the logit of the given class."""

    temperature: float = 1.0

    def of(self, logits, classes):
        other_logits = logits.scatter(1, classes[:, None], -torch.inf)
        soft_maximum = (other_logits / self.temperature).logsumexp(1) * self.temperature
        return soft_maximum - _gather_logits(logits, classes)


class RunnerUpMargin(SoftMargin):
    """Interpolates toward the margin of the clean image's runner-up class. Requires `RunnerUpAscent`."""

    weight: float = 0.5

    def of(self, logits, classes):
        labels = classes % logits.shape[1]
        runner_up_classes = classes // logits.shape[1]
        runner_up_margin = _gather_logits(logits, runner_up_classes) - _gather_logits(logits, labels)
        return super().of(logits, labels).lerp(runner_up_margin, self.weight)


class RunnerUpAscent(Ascent):
    """Passes each image's runner-up class to `RunnerUpMargin`, encoded as `label + runner_up * class_count`."""

    def prepare(self, context):
        if not isinstance(self.loss, RunnerUpMargin):
            return context
        with torch.no_grad():
            logits = context.engine.surrogates[0].original_model(context.clean)
        runner_up_classes = logits.scatter(1, context.classes[:, None], -torch.inf).argmax(1)
        return replace(context, classes=context.classes + runner_up_classes * logits.shape[1])


def _gather_logits(logits, classes):
    return logits.gather(1, classes[:, None])[:, 0]
