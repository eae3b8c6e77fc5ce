# auto versus MGAA on four surrogates, at 110 passes each.
images: nips17
skip: 100
limit: 200
eps: 8/255
surrogate: resnet18.a1_in1k+resnet34.tv_in1k+mobilenetv2_100.ra_in1k+densenet121.tv_in1k
victims: [google/vit-base-patch16-224, resnet50.a1_in1k]
attacks: ["auto:steps=110", "mgaa:base=dim,probability=0.7,tasks=10,inner_steps=5,train_models=2"]
