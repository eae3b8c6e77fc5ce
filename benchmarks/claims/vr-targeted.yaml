# Tables 5b and 9, and Figure 5 of Wu et al. (2018).
images: nips17
limit: 100
precision: fp32
eps: 20/255
targeted: true
surrogate: resnet34.tv_in1k+mobilenetv2_100.ra_in1k
victims: [resnet18.a1_in1k, densenet121.tv_in1k]
attacks:
  - i-fgsm:steps=10,step_size=2/255|5/255|15/255|25/255
  - vr-igsm:steps=10,step_size=15/255,samples=5
