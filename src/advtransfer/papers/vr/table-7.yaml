title: FGSM and vr-FGSM on ImageNet.
images: imagenet
study:
  eps: 15/255
  sample: 5000
  only_correct: true
surrogates: [densenet121, resnet152, resnet34, vgg13_bn, vgg19_bn]
victims: [densenet121, resnet152, resnet34, vgg13_bn, vgg19_bn]
attacks:
  FGSM: fgsm
  vr-FGSM: vr-fgsm:samples=20,sigma=15/255
published:
  rate:
    FGSM:
      densenet121: ['-', 34.4, 46.2, 53.0, 44.9]
      resnet152: [39.2, '-', 45.4, 43.3, 36.8]
      resnet34: [46.3, 38.4, '-', 54.4, 46.7]
      vgg13_bn: [23.0, 16.0, 28.0, '-', 54.2]
      vgg19_bn: [28.1, 18.7, 31.5, 62.2, '-']
    vr-FGSM:
      densenet121: ['-', 66.7, 74.5, 72.5, 71.4]
      resnet152: [67.2, '-', 71.3, 62.4, 61.5]
      resnet34: [71.1, 66.4, '-', 70.5, 68.8]
      vgg13_bn: [48.4, 34.4, 53.2, '-', 84.6]
      vgg19_bn: [58.8, 46.4, 62.3, 87.1, '-']
