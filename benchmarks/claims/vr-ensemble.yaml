# Tables 5a and 8 of Wu et al. (2018).
images: nips17
limit: 100
precision: fp32
eps: 15/255
surrogate: resnet18.a1_in1k+mobilenetv2_100.ra_in1k
victims: [resnet50.a1_in1k, densenet121.tv_in1k]
attacks: ["i-fgsm:steps=25,step_size=1/255", "vr-igsm:samples=5"]
