# Tables 4, 9, 10 and 11 of Yuan et al. (2021). MGAA without meta-test equals the attack dim.
images: nips17
limit: 100
precision: fp32
eps: 8/255
surrogate: resnet18.a1_in1k+resnet34.tv_in1k+mobilenetv2_100.ra_in1k+densenet121.tv_in1k
victims: [resnet50.a1_in1k, google/vit-base-patch16-224]
attacks:
  - "dim:probability=0.7"
  - dim:probability=0.7,steps=28
  - mgaa:base=dim,probability=0.7,tasks=10,inner_steps=5,train_models=2
  - mgaa:base=dim,probability=0.7,tasks=10,inner_steps=1,train_models=2
  - mgaa-no-meta-train:base=dim,probability=0.7,tasks=10
measures: perturbation-cosine
