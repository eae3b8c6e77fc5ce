title: Top-1 attack success rate of ensembles, targeted.
images: imagenet
study:
  eps: 20/255
  sample: 5000
  only_correct: true
  targeted: true
surrogates:
- resnet101+densenet121
- resnet18+resnet34+resnet101+densenet121
- vgg11_bn+vgg13_bn+resnet18+resnet34+densenet121
victims: [resnet152, resnet50, vgg13_bn, vgg16_bn]
attacks:
  IGSM: i-fgsm:steps=20,step_size=15/255
  vr-IGSM: vr-igsm:steps=20,step_size=15/255,samples=20,sigma=15/255
published:
  rate:
    IGSM:
      resnet101+densenet121: [11.6, 11.9, 2.6, 2.6]
      resnet18+resnet34+resnet101+densenet121: [30.3, 36.8, 10.8, 12.8]
      vgg11_bn+vgg13_bn+resnet18+resnet34+densenet121: [10.1, 22.2, '-', 42.1]
    vr-IGSM:
      resnet101+densenet121: [37.1, 34.5, 10.5, 14.1]
      resnet18+resnet34+resnet101+densenet121: [55.2, 57.3, 29.1, 35.0]
      vgg11_bn+vgg13_bn+resnet18+resnet34+densenet121: [35.1, 47.9, '-', 72.1]
