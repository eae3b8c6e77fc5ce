title: Momentum, variance reduction and their combination.
images: imagenet
study:
  eps: 15/255
  sample: 5000
  only_correct: true
surrogates: [resnet18, densenet121, vgg13_bn]
victims: [resnet18, densenet121, vgg13_bn]
attacks:
  m-IGSM: mi-fgsm:steps=5,step_size=5/255
  vr-IGSM: vr-igsm:steps=5,step_size=5/255,samples=20,sigma=15/255
  m-vr-IGSM: m-vr-igsm:steps=5,step_size=5/255,samples=20,sigma=15/255
published:
  rate:
    m-IGSM:
      resnet18: ['-', 65.6, 70.4]
      densenet121: [72.7, '-', 68.7]
      vgg13_bn: [43.1, 28.4, '-']
    vr-IGSM:
      resnet18: ['-', 73.1, 77.7]
      densenet121: [84.5, '-', 80.3]
      vgg13_bn: [58.6, 44.7, '-']
    m-vr-IGSM:
      resnet18: ['-', 86.5, 86.7]
      densenet121: [91.1, '-', 86.7]
      vgg13_bn: [74.3, 60.9, '-']
