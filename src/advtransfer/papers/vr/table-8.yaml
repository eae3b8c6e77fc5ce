title: Top-1 attack success rate of ensembles, untargeted.
images: imagenet
study:
  eps: 20/255
  sample: 5000
  only_correct: true
surrogates: [resnet18+resnet34+resnet101, vgg11_bn+densenet161, resnet34+vgg16_bn+alexnet]
victims: [densenet121, resnet152, resnet50, vgg13_bn]
attacks:
  IGSM: i-fgsm:steps=100,step_size=3/255
  vr-IGSM: vr-igsm:steps=50,step_size=3/255,samples=20,sigma=15/255
published:
  rate:
    IGSM:
      resnet18+resnet34+resnet101: [87.8, 94.6, 97.4, 84.1]
      vgg11_bn+densenet161: [86.8, 62.9, 80.3, 94.9]
      resnet34+vgg16_bn+alexnet: [68.9, 54.6, 77.9, 98.1]
    vr-IGSM:
      resnet18+resnet34+resnet101: [97.8, 98.9, 99.4, 96.1]
      vgg11_bn+densenet161: [97.2, 89.7, 94.8, 98.4]
      resnet34+vgg16_bn+alexnet: [91.3, 87.2, 96.2, 99.1]
