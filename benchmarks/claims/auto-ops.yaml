# auto (100 passes) versus OPS (210 passes).
images: nips17
skip: 100
limit: 200
surrogate: resnet34.tv_in1k
victims: [google/vit-base-patch16-224, resnet50.a1_in1k]
attacks: [auto, "ops:neighbors=5,operators=4"]
