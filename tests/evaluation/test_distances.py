"""The distortion metrics that a study stores."""

import numpy as np
import pytest
from helpers import read_results, run_test_study
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity


def test_stored_psnr_and_ssim_match_scikit_image(project):
    run_test_study(eps="12/255")
    result = read_results().iloc[-1]
    clean = np.array(Image.open(f"run/clean/{result.id}.png"))
    adversarial = np.array(Image.open(f"run/{result.examples}/{result.id}.png"))
    expected_ssim = structural_similarity(
        clean, adversarial, channel_axis=2, gaussian_weights=True, use_sample_covariance=False
    )
    assert expected_ssim < 0.99
    assert result.ssim == pytest.approx(expected_ssim, abs=1e-4)
    assert result.psnr == pytest.approx(peak_signal_noise_ratio(clean, adversarial))


def test_summary_distortion_of_sign_noise_matches_closed_form(project):
    row = run_test_study(attacks="noise", eps="12/255").iloc[0]
    assert row.psnr == pytest.approx(20 * np.log10(255 / 12))
    assert row.l2 == pytest.approx(12 / 255 * np.sqrt(3 * 16 * 16))
