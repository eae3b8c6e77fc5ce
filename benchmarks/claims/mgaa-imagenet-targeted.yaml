# Table 3 of Yuan et al. (2021).
images: nips17
limit: 100
precision: fp32
eps: 16/255
targeted: true
surrogate: resnet18.a1_in1k+resnet34.tv_in1k+mobilenetv2_100.ra_in1k+densenet121.tv_in1k
victims: [resnet50.a1_in1k]
attacks:
  - "ti-dim:kernel_size=7"
  - ti-dim:kernel_size=7,steps=28
  - mgaa:base=ti-dim,kernel_size=7,tasks=10,inner_steps=5,train_models=2
