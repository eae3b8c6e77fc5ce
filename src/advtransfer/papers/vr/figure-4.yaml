title: Destruction rates under rotation, noise, blur and JPEG.
images: imagenet
study:
  eps: 15/255
  sample: 5000
  only_correct: true
  defenses:
  - none
  - rotate:degrees=2|5|10|20
  - gaussian-noise:sigma=5/255|10/255|15/255|25/255
  - gaussian-blur:radius=0.5|1|1.5|2
  - jpeg:quality=90|70|50|30
surrogates: [densenet121]
victims: [resnet34]
attacks:
  FGSM: fgsm
  vr-FGSM: vr-fgsm:samples=20,sigma=15/255
  IGSM: i-fgsm:steps=5,step_size=5/255
  vr-IGSM: vr-igsm:steps=5,step_size=5/255,samples=20,sigma=15/255
result_table: destruction
