"""Updates in isolation."""

import pytest
import torch
import torch.nn.functional as F

from advtransfer.attacks import Blur


def test_blur_kernel_of_size_7_is_normalized_gaussian_with_unit_sigma():
    impulse = F.pad(torch.ones(1, 1, 1, 1), (5, 5, 5, 5))
    response = Blur().apply(impulse, {}, None)[0][0, 0]
    assert response.sum() == pytest.approx(1) and (response > 0).sum() == 49
    assert response[5, 6] / response[5, 5] == pytest.approx(0.60653, abs=1e-4)
