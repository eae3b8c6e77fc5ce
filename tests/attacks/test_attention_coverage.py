"""PNA and TGR edit every attention block and MLP, or reject the surrogate."""

import pytest
import timm
import torch
from torch import nn

import advtransfer as at
from advtransfer.attacks import RandomStreams, SkipAttention, TrimTokens
from advtransfer.engine.gradients import GradientEngine


class MixedAttention(nn.Module):
    """One attention layer with matmul, followed by one in the form `form`."""

    def __init__(self, form):
        super().__init__()
        self.form = form
        self.embedding = nn.Conv2d(3, 8, 16, 16)
        self.attention = nn.MultiheadAttention(8, 1, batch_first=True)

    def forward(self, images):
        tokens = self.embedding(images).flatten(2).mT
        tokens = (tokens @ tokens.mT).softmax(-1) @ tokens
        if self.form == "module":
            return self.attention(tokens, tokens, tokens)[0].mean(1)
        weights = torch.einsum("nqc,nkc->nqk", tokens, tokens).softmax(-1)
        if self.form == "einsum":
            return torch.einsum("nqk,nkc->nqc", weights, tokens).mean(1)
        return (tokens.mT @ weights.mT).mean(2)


def build_surrogate(module):
    return GradientEngine([at.Model(module.eval())], (3, 64, 64), "fp32").surrogates[0]


def list_hooked_ops(edit, surrogate):
    return [op for op, _ in edit.taps(surrogate, RandomStreams(("",)))]


@pytest.mark.parametrize("edit", [SkipAttention(), TrimTokens()])
def test_edit_hooks_talking_heads_and_class_attention_of_cait(edit):
    surrogate = build_surrogate(timm.create_model("cait_xxs24_224", img_size=64, embed_dim=24, depth=4))
    names = [op.name for op in list_hooked_ops(edit, surrogate)]
    assert names.count("softmax") + names.count("scaled_dot_product_attention") == 4 + 2


def test_tgr_hooks_convolutional_mlp_of_each_attention_block():
    settings = {"img_size": 64, "init_channels": 8, "embed_dim": 48, "depth": (1, 2, 1), "num_heads": 2}
    surrogate = build_surrogate(timm.create_model("visformer_small", **settings))
    expected = [surrogate.wiring.find_output_op(f"{block}.mlp") for block in ("stage2.0", "stage2.1", "stage3.0")]
    assert [op for op in list_hooked_ops(TrimTokens(), surrogate) if op.name == "conv2d"] == expected


def test_tgr_zeroes_extreme_positions_of_each_feature_map_channel():
    output = torch.zeros(1, 2, 2, 2, requires_grad=True)
    TrimTokens(mlp=0.5)._trim_mlp_output(1, output).backward(torch.arange(1.0, 9).view(1, 2, 2, 2))
    assert output.grad.flatten().tolist() == [0, 1, 1.5, 0, 0, 3, 3.5, 0]


@pytest.mark.parametrize("form", ["module", "einsum", "transposed"])
def test_mixed_attention_is_fully_edited_by_pna_and_rejected_by_tgr(form):
    surrogate = build_surrogate(MixedAttention(form))
    assert len(list_hooked_ops(SkipAttention(), surrogate)) == 2
    with pytest.raises(at.InputError, match="cannot edit 1 attention layers"):
        list_hooked_ops(TrimTokens(), surrogate)
    assert not list_hooked_ops(TrimTokens(where_possible=True), surrogate)
