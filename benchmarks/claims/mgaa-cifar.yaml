# Tables 5 and 10 of Yuan et al. (2021). MGAA without meta-test equals its base attack.
images: cifar10
limit: 1000
precision: fp32
eps: 8/255
surrogate: advtransfer/resnet20.cifar10+advtransfer/resnet32.cifar10+models/lenet/model.yaml+models/lenet-fgsm/model.yaml
victims: [advtransfer/resnet56.cifar10, models/densenet40/model.yaml]
attacks:
  - si-ni
  - mi-fgsm
  - "dim:probability=0.7"
  - "ti-dim:kernel_size=7"
  - dim:probability=0.7,steps=28
  - mgaa:base=mi-fgsm,tasks=10,inner_steps=5,train_models=2
  - mgaa:base=dim,probability=0.7,tasks=10,inner_steps=5,train_models=2
  - mgaa:base=ti-dim,kernel_size=7,tasks=10,inner_steps=5,train_models=2
  - mgaa-no-meta-train:base=dim,probability=0.7,tasks=10
