# The untargeted methods for a single CNN surrogate, at an equal pass budget.
images: nips17
limit: 48
eps: 16/255
budget: 50
surrogate: resnet34.tv_in1k
victims: [resnet50.a1_in1k, google/vit-base-patch16-224]
attacks:
  [noise, mi-fgsm, ni-fgsm, "dim:probability=0.7", "ti-dim:kernel_size=7", si-ni, m-vr-igsm, vmi-fgsm, vni-fgsm,
   emi-fgsm, pi-fgsm, gra, pgn, mef, admix, dem, "ssa:straight_through=false", "sia:all_transforms=false",
   bsr, decowa, ops, sgm, linbp, bpa, ghost, fia, ila, bfa]
