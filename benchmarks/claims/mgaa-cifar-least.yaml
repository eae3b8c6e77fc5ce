# Table 12 and Figure 2 of Yuan et al. (2021), on CIFAR-10.
images: cifar10
limit: 200
precision: fp32
eps: [2/255, 4/255, 8/255]
surrogate: advtransfer/resnet20.cifar10+advtransfer/resnet32.cifar10+models/lenet/model.yaml+models/lenet-fgsm/model.yaml
victims: [advtransfer/resnet56.cifar10, models/densenet40/model.yaml]
attacks: ["dim:probability=0.7", "mgaa:base=dim,probability=0.7,tasks=10,inner_steps=5,train_models=2"]
measures: least-perturbation
