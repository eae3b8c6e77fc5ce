title: Attack success rate of vr-FGSM against sigma.
images: imagenet
study:
  eps: 15/255
  sample: 5000
  only_correct: true
surrogates: [resnet18, densenet161]
victims: [resnet152, vgg13_bn]
attacks:
  vr-FGSM: vr-fgsm:samples=20,sigma=1/255|5/255|10/255|15/255|20/255|30/255|45/255
result_table: sweep-sigma
