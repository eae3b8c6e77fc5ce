title: Decision boundaries around one image.
images: imagenet
study:
  eps: 15/255
  limit: 1
  only_correct: true
  measures: boundary-map:samples=1000,sigma=15/255,points=31
surrogates: [resnet34]
victims: [densenet121]
attacks:
  FGSM: fgsm
result_table: boundary-map
