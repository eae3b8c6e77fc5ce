title: Untargeted attacks on CIFAR-10.
images: cifar10
study:
  eps: 8/255
surrogates:
- ResNet-18+ResNetv2-18+GoogLeNet+ResNeXt-29+SENet-18+RegNetX-200mf+DLA+Shake-ResNet-26+Adv_ResNet-18+Adv_DenseNet-121
victims: [ResNet-18, ResNetv2-18, GoogLeNet, ResNeXt-29, SENet-18, RegNetX-200mf, DLA, Shake-ResNet-26, Adv_ResNet-18, Adv_DenseNet-121,
  PyramidNet-164, CbamResNeXt, Adv_GoogLeNet, Adv_ResNet-18_ll, k-WTA, GBZ, ADP]
attacks:
  MIM: mi-fgsm:steps=40
  MGAA w/ MIM: mgaa:base=mi-fgsm,tasks=40,inner_steps=5,train_models=5
  DIM: dim:probability=0.7,steps=40
  MGAA w/ DIM: mgaa:base=dim,probability=0.7,tasks=40,inner_steps=5,train_models=5
  TI-DIM: ti-dim:kernel_size=7,steps=40
  MGAA w/ TI-DIM: mgaa:base=ti-dim,kernel_size=7,tasks=40,inner_steps=5,train_models=5
published:
  raw_rate:
    MIM:
      zoo: [99.84, 99.96, 99.99, 99.98, 99.94, 99.76, 99.89, 99.72, 80.39, 96.68, 98.49, 99.56, 90.55, 39.2, 96.34, 82.92,
        96.66]
    MGAA w/ MIM:
      zoo: [99.99, 100.0, 100.0, 99.99, 99.99, 99.91, 99.87, 99.87, 85.86, 99.19, 99.35, 99.97, 97.49, 55.94, 97.09, 87.2,
        97.69]
    DIM:
      zoo: [99.86, 99.98, 99.98, 99.99, 99.98, 99.75, 99.9, 99.81, 80.71, 96.45, 99.03, 99.68, 93.34, 45.62, 96.38, 85.65,
        96.95]
    MGAA w/ DIM:
      zoo: [99.98, 100.0, 100.0, 100.0, 99.99, 99.87, 99.99, 99.93, 85.07, 98.88, 99.48, 99.89, 98.71, 68.22, 97.26, 90.07,
        98.84]
    TI-DIM:
      zoo: [99.86, 99.96, 99.98, 99.99, 99.97, 99.76, 99.94, 99.85, 81.17, 96.66, 99.27, 99.74, 93.61, 46.69, 96.5, 85.76,
        96.92]
    MGAA w/ TI-DIM:
      zoo: [99.95, 100.0, 100.0, 100.0, 100.0, 99.93, 99.98, 99.9, 85.63, 99.19, 99.51, 99.99, 98.76, 68.77, 97.35, 90.04,
        98.62]
