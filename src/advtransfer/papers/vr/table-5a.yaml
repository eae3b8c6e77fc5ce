title: Top-5 attack success rate of ensembles, untargeted.
images: imagenet
study:
  eps: 15/255
  sample: 5000
  only_correct: true
surrogates: [resnet18+resnet34+resnet101, vgg11_bn+densenet161, resnet34+vgg16_bn+alexnet]
victims: [densenet121, resnet152, resnet50, vgg13_bn]
attacks:
  IGSM: i-fgsm:steps=200,step_size=1/255
  vr-IGSM: vr-igsm:steps=10,step_size=5/255,samples=20,sigma=15/255
published:
  top5_rate:
    IGSM:
      resnet18+resnet34+resnet101: [43.0, 54.5, 62.6, 42.0]
      vgg11_bn+densenet161: [40.5, 18.5, 33.4, 68.3]
      resnet34+vgg16_bn+alexnet: [26.5, 15.7, 33.8, 77.8]
    vr-IGSM:
      resnet18+resnet34+resnet101: [75.5, 81.6, 85.4, 74.2]
      vgg11_bn+densenet161: [73.5, 56.4, 70.2, 85.6]
      resnet34+vgg16_bn+alexnet: [65.2, 55.3, 72.8, 89.9]
