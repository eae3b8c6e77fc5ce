title: Attacks with and without variance reduction on CIFAR-10.
images: cifar10
study:
  eps: 10/255
surrogates: [lenet, resnet20, densenet]
victims: [lenet, resnet20, densenet]
attacks:
  FGSM: fgsm
  vr-FGSM: vr-fgsm:samples=100,sigma=15/255
  IGSM: i-fgsm:steps=5,step_size=4/255
  vr-IGSM: vr-igsm:steps=5,step_size=4/255,samples=20,sigma=15/255
published:
  raw_rate:
    FGSM:
      lenet: ['-', 29.0, 28.7]
      resnet20: [25.4, '-', 71.6]
      densenet: [26.0, 72.0, '-']
    vr-FGSM:
      lenet: ['-', 28.7, 29.0]
      resnet20: [30.3, '-', 90.0]
      densenet: [31.9, 90.5, '-']
    IGSM:
      lenet: ['-', 30.8, 30.6]
      resnet20: [24.9, '-', 85.9]
      densenet: [25.9, 92.9, '-']
    vr-IGSM:
      lenet: ['-', 31.7, 31.3]
      resnet20: [26.9, '-', 97.6]
      densenet: [28.4, 99.0, '-']
