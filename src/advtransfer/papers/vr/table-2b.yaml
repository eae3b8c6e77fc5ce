title: Transfer between network depths on CIFAR-10.
images: cifar10
study:
  eps: 10/255
surrogates: [resnet20, resnet44, resnet56]
victims: [resnet20, resnet44, resnet56, densenet]
attacks:
  FGSM: fgsm
published:
  raw_rate:
    FGSM:
      resnet20: ['-', 70.4, 64.0, 71.6]
      resnet44: [65.4, '-', 57.1, 65.8]
      resnet56: [66.2, 62.9, '-', 40.3]
