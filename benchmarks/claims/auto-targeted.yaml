# auto versus CFM, targeted.
images: nips17
skip: 100
limit: 200
targeted: true
budget: 300
surrogate: resnet34.tv_in1k
victims: [google/vit-base-patch16-224, resnet50.a1_in1k]
attacks: [auto, cfm]
