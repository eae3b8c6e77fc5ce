# auto versus the five best methods of ranking.yaml, at a pass budget of 50.
images: nips17
skip: 100
limit: 200
eps: [16/255, 8/255]
budget: 50
surrogate: resnet34.tv_in1k
victims: [google/vit-base-patch16-224, resnet50.a1_in1k]
attacks: [auto, dem, bfa, "dim:probability=0.7", "ti-dim:kernel_size=7", "sia:all_transforms=false"]
