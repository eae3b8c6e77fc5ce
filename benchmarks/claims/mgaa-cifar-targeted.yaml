# Table 3 of Yuan et al. (2021), on CIFAR-10.
images: cifar10
limit: 1000
precision: fp32
eps: 8/255
surrogate: advtransfer/resnet20.cifar10+advtransfer/resnet32.cifar10+models/lenet/model.yaml+models/lenet-fgsm/model.yaml
victims: [advtransfer/resnet56.cifar10, models/densenet40/model.yaml]
targeted: true
attacks:
  - "dim:probability=0.7"
  - dim:probability=0.7,steps=28
  - mgaa:base=dim,probability=0.7,tasks=10,inner_steps=5,train_models=2
