title: Attack success rate of vr-FGSM against the number of noise samples.
images: imagenet
study:
  eps: [5/255, 10/255, 15/255]
  sample: 5000
  only_correct: true
surrogates: [resnet18, densenet161]
victims: [resnet152, vgg13_bn]
attacks:
  vr-FGSM: vr-fgsm:samples=1|2|5|10|20|50,sigma=15/255
result_table: sweep-samples
