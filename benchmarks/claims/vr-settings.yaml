# Figure 3 of Wu et al. (2018).
images: nips17
limit: 100
precision: fp32
eps: 15/255
surrogate: resnet18.a1_in1k
victims: [resnet34.tv_in1k, densenet121.tv_in1k]
attacks:
  - fgsm
  - vr-fgsm:samples=10,sigma=1/255|5/255|15/255|45/255
  - vr-fgsm:samples=1|3,sigma=15/255
