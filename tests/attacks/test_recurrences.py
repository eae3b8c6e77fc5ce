"""The recurrences of MI-FGSM, NI-FGSM, MGAA and vr-IGSM, on mock models with scripted gradients."""

import torch
import torch.nn.functional as F
from nets import make_noise_images, make_small_net

import advtransfer as at


class ScriptedGradientModel(torch.nn.Module):
    """A mock whose logit loss has the next of `gradients`. It appends (name, input in 8-bit levels) to `calls`."""

    def __init__(self, name, gradients, calls):
        super().__init__()

        # A closure, so that a deep copy of the module shares both lists.
        def pop_gradient(levels):
            calls.append((name, levels))
            return gradients.pop(0)

        self.pop_gradient = pop_gradient

    def forward(self, images):
        levels = (images.detach().flatten() * 255).round(decimals=3).tolist()
        gradient = self.pop_gradient(levels) if images.requires_grad else [0] * len(levels)
        return F.pad(-(images.flatten(1) @ images.new_tensor(gradient))[:, None], (0, 1))


def run_with_gradients(attack, gradients, clean_levels, model_count=1):
    """Return the adversarial image in 8-bit levels, and the (model index, input levels) of each gradient call."""
    calls, gradients = [], list(gradients)
    image = torch.tensor(clean_levels, dtype=torch.float64).view(1, 1, 1, -1) / 255
    adversarial = attack([ScriptedGradientModel(index, gradients, calls) for index in range(model_count)], image, [0])
    assert not gradients
    return (adversarial.flatten() * 255).round().tolist(), calls


def test_momentum_accumulates_normalized_gradients():
    # Normalized: (1.5, -0.5), (-1, 1), (-0.2, -1.8). With decay 1: (1.5, -0.5), (0.5, 0.5), (0.3, -1.3).
    gradients = [(3, -1), (-10, 10), (-0.1, -0.9)]
    output, calls = run_with_gradients(at.attack("mi-fgsm:steps=3,loss=logit", eps=6 / 255), gradients, [100, 100])
    assert [levels for _, levels in calls] == [[100, 100], [102, 98], [104, 100]]
    assert output == [106, 98]
    # With decay 0.5: (1.5, -0.5), (-0.25, 0.75), (-0.325, -1.425).
    attack = at.attack("mi-fgsm:steps=3,loss=logit,decay=0.5", eps=6 / 255)
    output, _ = run_with_gradients(attack, gradients, [100, 100])
    assert output == [98, 98]


def test_ni_fgsm_evaluates_gradient_one_momentum_step_ahead():
    _, calls = run_with_gradients(at.attack("ni-fgsm:steps=2,loss=logit", eps=4 / 255), [(3, -1), (1, 1)], [100, 100])
    assert calls[1][1] == [102 + 2 * 1.5, 98 - 2 * 0.5]


def test_mgaa_keeps_only_meta_test_step():
    attack = at.attack("mgaa:base=i-fgsm,tasks=2,inner_steps=2,step_size=3/255,loss=logit", eps=3 / 255)
    first_task, second_task = [(1, 1, 1), (1, -1, 1), (1, -1, -1)], [(1, -1, 1), (1, -1, 1), (1, 1, 1)]
    output, calls = run_with_gradients(attack, first_task + second_task, [100, 100, 254], model_count=2)
    # Meta-train is clamped to the pixel range (255), but not to eps (105 and 95).
    assert [levels for _, levels in calls[:3]] == [[100, 100, 254], [101, 101, 255], [102, 100, 255]]
    assert [levels for _, levels in calls[3:]] == [[103, 97, 251], [104, 96, 252], [105, 95, 253]]
    assert output == [103, 100, 254]
    for task_calls in (calls[:3], calls[3:]):
        first_train_model, second_train_model, test_model = (name for name, _ in task_calls)
        assert first_train_model == second_train_model != test_model


def test_mgaa_shares_momentum_between_meta_train_and_meta_test():
    # Train, test, train, test: the buffer is (1.8, 0.2), (0.8, -0.8), (1.8, -1.8), (0.8, -0.8).
    # The meta-test gradients alone would decrease the first value both times.
    attack = at.attack("mgaa:base=mi-fgsm,tasks=2,inner_steps=1,loss=logit", eps=4 / 255)
    output, _ = run_with_gradients(attack, [(9, 1), (-1, -1), (1, -1), (-1, 1)], [100, 100], model_count=2)
    assert output == [104, 96]


def test_mgaa_samples_tasks_per_image_and_matches_cost_formula():
    attack = at.attack("mgaa:base=dim,tasks=10,inner_steps=5,train_models=2")
    result = attack.run([make_small_net(seed) for seed in range(4)], make_noise_images(6), [0] * 6)
    assert result.passes.tolist() == [110] * 6
    assert len(result.model_passes.unique(dim=0)) > 3
    assert at.attack("mgaa").count_passes(10) == 40 * (5 * 5 + 1)
    assert at.attack("mgaa").count_passes(3) == 40 * (5 * 2 + 1)


def test_vr_igsm_noise_is_gaussian_unclipped_and_independent_between_steps():
    attack = at.attack("vr-igsm:samples=1,steps=2,loss=logit", eps=15 / 255)
    _, calls = run_with_gradients(attack, [[1] * 4000] * 2, [0] * 4000)
    first_input, second_input = (torch.tensor(levels) for _, levels in calls)
    assert abs(first_input.std() - 15) < 0.6 and abs(first_input.mean()) < 0.8 and first_input.min() < -30
    assert abs(torch.corrcoef(torch.stack([first_input, second_input]))[0, 1]) < 0.06
