title: Top-5 attack success rate of ensembles, targeted.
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
  top5_rate:
    IGSM:
      resnet101+densenet121: [28.1, 26.2, 7.7, 8.1]
      resnet18+resnet34+resnet101+densenet121: [50.4, 54.7, 23.2, 28.1]
      vgg11_bn+vgg13_bn+resnet18+resnet34+densenet121: [24.3, 36.9, '-', 62.2]
    vr-IGSM:
      resnet101+densenet121: [56.8, 52.4, 23.6, 29.7]
      resnet18+resnet34+resnet101+densenet121: [70.4, 72.4, 44.2, 52.6]
      vgg11_bn+vgg13_bn+resnet18+resnet34+densenet121: [55.8, 65.9, '-', 83.5]
