"""A fast spec for every registered attack, with images and surrogates to run it on."""

import torch
from nets import make_hybrid_net, make_noise_images, make_small_net

import advtransfer as at
from advtransfer.attacks import Edit
from advtransfer.attacks.methods import Search
from advtransfer.attacks.recipes import list_recipes

SAMPLING_ATTACKS = ["vmi-fgsm", "vni-fgsm", "emi-fgsm", "gra", "pgn", "mef", "dem", "ssa", "sia", "bsr", "decowa"]
FAST_SETTINGS = {
    "auto": ":steps=9",
    "mgaa": ":tasks=4,inner_steps=2",
    "mgaa-no-meta-train": ":tasks=4",
    "mgaa-no-meta-test": ":tasks=4",
    "vr-igsm": ":samples=3",
    "m-vr-igsm": ":samples=3",
    "admix": ":partners=2,scales=2,steps=4",
    "ops": ":neighbors=2,operators=2,steps=4",
    "apgd": ":steps=6",
    "apgd-dlr": ":steps=6",
    "apgd-t": ":steps=4,rivals=2",
    "square": ":queries=40",
    "svre": ":rounds=1,steps=3",
    "ila": ":guide_steps=3,steps=4",
    **dict.fromkeys([*SAMPLING_ATTACKS, "fia", "bfa"], ":samples=3,steps=4"),
    **dict.fromkeys(["pi-fgsm", "sgm", "linbp", "bpa", "ghost", "pna", "tgr", "cwa", "logit", "cfm"], ":steps=4"),
}
COMBINED_SPECS = [
    "mgaa:base=auto,tasks=3,inner_steps=2",
    "mi-fgsm:views=warp(bend=0.1,stretch=1.2,shift=0.05,degrees=5,flip=false,smallest=0.9),steps=6",
    "mgaa:base=vr-igsm,samples=2,tasks=3",
    "mgaa:base=bsr,samples=2,tasks=3,inner_steps=1",
    "mgaa:base=fia,samples=2,tasks=3,inner_steps=1",
    "sgm:views=gaussian-noise(samples=2),steps=3",
    "dem:samples=2,steps=3,views=gaussian-noise(samples=2),estimator=two-point(samples=2)",
    "fia:samples=2,steps=3,edits=skip-gradient,estimator=variance-tuning(samples=2),updates=[blur,damping]",
    "cwa:base=vmi-fgsm,samples=2,steps=3",
]
ATTACK_SPECS = [recipe.name + FAST_SETTINGS.get(recipe.name, "") for recipe in list_recipes()] + COMBINED_SPECS
# A search has no single step, and reads on the host which images are finished.
STEPWISE_SPECS = [spec for spec in ATTACK_SPECS if not isinstance(at.attack(spec).method, Search)]
GRADIENT_ATTACK_SPECS = [spec for spec in ATTACK_SPECS if spec.partition(":")[0] not in ("noise", "square")]
IMAGES, LABELS = make_noise_images(5), torch.tensor([0, 1, 2, 3, 0])
THREATS = [{"eps": 8 / 255}, {"eps": 0.03}, {"eps": 0.5, "norm": "l2"}]


def make_surrogates(spec="fgsm"):
    """Return three surrogates that have the ops that the attack `spec` requires."""
    has_edits = any(isinstance(part, Edit) for part in at.attack(spec).iter_parts())
    make_net = make_hybrid_net if has_edits else make_small_net
    return [make_net(seed) for seed in range(3)]
