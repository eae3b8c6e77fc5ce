title: Transfer between architectures on ImageNet.
images: imagenet
study:
  eps: 15/255
  sample: 5000
  only_correct: true
surrogates: [resnet18, resnet101, vgg13_bn, vgg16_bn, densenet121, densenet161]
victims: [resnet18, resnet101, vgg13_bn, vgg16_bn, densenet121, densenet161]
attacks:
  FGSM: fgsm
  IGSM: i-fgsm:steps=5,step_size=5/255
published:
  rate:
    FGSM:
      resnet18: ['-', 36.9, 51.8, 45.1, 41.1, 30.0]
      resnet101: [48.5, '-', 38.9, 33.1, 33.2, 28.7]
      vgg13_bn: [35.5, 14.8, '-', 58.8, 19.1, 13.8]
      vgg16_bn: [35.2, 15.6, 61.9, '-', 21.1, 15.8]
      densenet121: [49.3, 34.4, 47.6, 41.0, '-', 38.5]
      densenet161: [45.7, 33.8, 48.6, 41.3, 43.4, '-']
    IGSM:
      resnet18: ['-', 43.4, 58.0, 51.7, 49.2, 35.8]
      resnet101: [57.2, '-', 41.6, 40.0, 46.9, 43.2]
      vgg13_bn: [26.8, 10.8, '-', 90.7, 15.9, 11.7]
      vgg16_bn: [26.1, 11.1, 91.1, '-', 16.8, 13.2]
      densenet121: [63.8, 50.7, 58.7, 57.8, '-', 73.6]
      densenet161: [56.3, 54.6, 56.0, 55.9, 78.5, '-']
