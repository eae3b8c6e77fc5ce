title: Gradient similarity against the number of noise samples.
images: imagenet
study:
  eps: 15/255
  sample: 5000
  only_correct: true
  measures: gradient-cosine:samples=[1,2,5,10,20,50,100],sigma=15/255
surrogates: [vgg13_bn, densenet121]
victims: [vgg16_bn, vgg13_bn]
attacks:
  FGSM: fgsm
result_table: gradient-cosine
