"""Networks with a built-in defense: k-WTA, ADP and GBZ."""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advtransfer.core.png import Shape
from advtransfer.models.small.classic_networks import ResNet

_ENSEMBLE_SIZE = 3
# The output width of `ResNet.extract_features`.
_FEATURE_COUNT = 64


class CustomLossModule(nn.Module, ABC):
    """A network whose training loss is not plain cross-entropy."""

    @abstractmethod
    def compute_training_loss(self, x: Tensor, labels: Tensor) -> Tensor:
        """Return the scalar loss for normalized (N, C, H, W) inputs `x` and (N,) `labels`."""


class KWinnersTakeAll(nn.Module):
    """A ReLU replacement that keeps the largest 20% of each image's activations (Xiao et al., 2020)."""

    def __init__(self, **relu_options: Any) -> None:  # timm passes inplace=True to activation layers
        super().__init__()

    def forward(self, x: Tensor) -> Tensor:
        activations = x.detach().flatten(1)
        winner_count = max(activations.shape[1] // 5, 1)
        thresholds = activations.kthvalue(activations.shape[1] - winner_count + 1).values
        return x * (x >= thresholds.view(-1, 1, 1, 1))


class DiverseEnsemble(CustomLossModule):
    """ADP (Pang et al., 2019): three ResNet-20s, trained for diverse predictions on the non-label classes."""

    def __init__(self, class_count: int, shape: Shape) -> None:
        super().__init__()
        self.members = nn.ModuleList(ResNet(20, class_count, shape) for _ in range(_ENSEMBLE_SIZE))

    def forward(self, x: Tensor) -> Tensor:
        log_probabilities = torch.stack([member(x).log_softmax(1) for member in self.members])
        return log_probabilities.logsumexp(0) - math.log(_ENSEMBLE_SIZE)

    def compute_training_loss(self, x: Tensor, labels: Tensor) -> Tensor:
        logits = torch.stack([member(x) for member in self.members], 1).float()
        label_mask = F.one_hot(labels, logits.shape[2]).bool()[:, None]
        ensemble_entropy = torch.special.entr(logits.softmax(2).mean(1).clamp_min(1e-20)).sum(1)
        non_label_predictions = F.normalize(logits.masked_fill(label_mask, -torch.inf).softmax(2), dim=2)
        gram_matrix = non_label_predictions @ non_label_predictions.mT
        log_diversity = (gram_matrix + 1e-6 * torch.eye(_ENSEMBLE_SIZE, device=x.device)).slogdet().logabsdet
        cross_entropy = -(logits.log_softmax(2) * label_mask).sum((1, 2))
        loss: Tensor = (cross_entropy - 2 * ensemble_entropy - 0.5 * log_diversity).mean()
        return loss


class GenerativeClassifier(CustomLossModule):
    """GBZ (Li et al., 2019): p(z) p(y|z) p(x|z), where x is the feature vector of a jointly trained ResNet-20.

    A class's logit is log p(x, y), estimated by importance sampling from q(z|x, y).
    """

    noise: Tensor

    def __init__(self, class_count: int, shape: Shape, latent_size: int = 16, sample_count: int = 10) -> None:
        super().__init__()
        self.class_count = class_count
        self.trunk = ResNet(20, class_count, shape)
        self.standardize = nn.BatchNorm1d(_FEATURE_COUNT, affine=False)
        self.encode = _build_mlp(_FEATURE_COUNT + class_count, 2 * latent_size)
        self.decode = _build_mlp(latent_size, _FEATURE_COUNT)
        self.classify = _build_mlp(latent_size, class_count)
        # Sampled once, so that inference is deterministic.
        self.register_buffer("noise", torch.randn(sample_count, 1, 1, latent_size))

    def forward(self, x: Tensor) -> Tensor:
        features = self.standardize(self.trunk.extract_features(x))[:, None].expand(-1, self.class_count, -1)
        one_hot_classes = torch.eye(self.class_count).to(features).expand(len(x), -1, -1)
        log_weights = self._compute_log_importance_weights(features, one_hot_classes, self.noise)
        return log_weights.logsumexp(0) - math.log(len(self.noise))

    def compute_training_loss(self, x: Tensor, labels: Tensor) -> Tensor:
        features = self.trunk.extract_features(x)
        noise = torch.randn(len(x), self.noise.shape[-1]).to(features)
        one_hot_labels = F.one_hot(labels, self.class_count).to(features)
        elbo = self._compute_log_importance_weights(self.standardize(features.detach()), one_hot_labels, noise)
        return F.cross_entropy(self.trunk.linear(features), labels) - elbo.mean()

    def _compute_log_importance_weights(self, features: Tensor, one_hot_classes: Tensor, noise: Tensor) -> Tensor:
        """Return log [p(z) p(y|z) p(x|z) / q(z|x, y)], up to an additive constant."""
        mean, log_std = self.encode(torch.cat([features, one_hot_classes], -1)).chunk(2, -1)
        latent = mean + noise * log_std.exp()
        log_prior_ratio = (log_std + (noise.square() - latent.square()) / 2).sum(-1)
        label_log_likelihood = (self.classify(latent).log_softmax(-1) * one_hot_classes).sum(-1)
        reconstruction_error = (self.decode(latent) - features).square().sum(-1) / 2
        log_weights: Tensor = log_prior_ratio + label_log_likelihood - reconstruction_error
        return log_weights


def _build_mlp(in_features: int, out_features: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(in_features, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, out_features)
    )
