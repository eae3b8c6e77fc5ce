# auto versus the five best methods of ranking.yaml that fit a pass budget of 10.
images: nips17
skip: 100
limit: 200
budget: 10
surrogate: resnet34.tv_in1k
victims: [google/vit-base-patch16-224, resnet50.a1_in1k]
attacks: [auto, dem, "dim:probability=0.7", "ti-dim:kernel_size=7", "sia:all_transforms=false", ops]
