title: Targeted IGSM against the step size and the number of steps.
images: imagenet
study:
  eps: 20/255
  sample: 1000
  only_correct: true
  targeted: true
surrogates:
- resnet101+densenet121
- resnet18+resnet34+resnet101+densenet121
- vgg11_bn+vgg13_bn+resnet18+resnet34+densenet121
victims: [resnet152, vgg16_bn]
attacks:
  IGSM: i-fgsm:steps=5|10|20,step_size=5/255|10/255|15/255|20/255|25/255
result_table: top5-sweep-step_size
