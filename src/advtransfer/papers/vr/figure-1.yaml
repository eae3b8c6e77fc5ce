title: Attack success rate against the surrogate's parameter count and error rate.
images: imagenet
study:
  eps: 15/255
  sample: 5000
  measures: capacity
surrogates:
- resnet18
- resnet34
- resnet50
- resnet101
- resnet152
- densenet121
- densenet161
- densenet169
- densenet201
- alexnet
- squeezenet1_1
victims: [vgg19_bn]
attacks:
  FGSM: fgsm
  IGSM: i-fgsm:steps=20,step_size=5/255
result_table: capacity
