"""FGSM with `F.cross_entropy`, whose float32 gradient loses precision when the model is confident.

Run it in a study as `--attack benchmarks/textbook.py:fgsm`.
"""

import torch


def fgsm(model, images, labels, eps):
    loss = torch.nn.functional.cross_entropy(model(images.requires_grad_()), labels)
    return images + eps * torch.autograd.grad(loss, images)[0].sign()
