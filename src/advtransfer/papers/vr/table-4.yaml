title: IGSM and vr-IGSM at 100 passes per image on ImageNet.
images: imagenet
study:
  eps: 15/255
  sample: 5000
  only_correct: true
surrogates: [densenet121, resnet152, resnet34, vgg13_bn, vgg19_bn]
victims: [densenet121, resnet152, resnet34, vgg13_bn, vgg19_bn]
attacks:
  IGSM: i-fgsm:steps=100,step_size=1/255
  vr-IGSM: vr-igsm:steps=5,step_size=5/255,samples=20,sigma=15/255
published:
  rate:
    IGSM:
      densenet121: ['-', 50.1, 59.9, 62.2, 56.5]
      resnet152: [52.5, '-', 57.2, 47.7, 42.9]
      resnet34: [51.5, 46.5, '-', 53.8, 49.1]
      vgg13_bn: [24.1, 14.3, 25.1, '-', 90.6]
      vgg19_bn: [27.1, 16.7, 27.6, 92.0, '-']
    vr-IGSM:
      densenet121: ['-', 80.6, 87.2, 82.2, 84.3]
      resnet152: [81.3, '-', 85.6, 71.1, 72.6]
      resnet34: [76.4, 73.1, '-', 74.8, 74.5]
      vgg13_bn: [49.2, 33.5, 54.1, '-', 96.4]
      vgg19_bn: [57.5, 41.6, 60.7, 96.1, '-']
