# Tables 4, 6 and 7, and Figure 2 of Wu et al. (2018).
images: nips17
limit: 100
only_correct: true
precision: fp32
eps: 15/255
surrogate: resnet34.tv_in1k
victim: densenet121.tv_in1k
attacks:
  - fgsm
  - vr-fgsm
  - i-fgsm:steps=100,step_size=1/255
  - vr-igsm
  - mi-fgsm:steps=5,step_size=5/255
  - m-vr-igsm
measures:
  - gradient-cosine:samples=[1,5,20],sigma=15/255
  - boundary-map:samples=100,points=21
