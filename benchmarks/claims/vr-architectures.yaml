# Table 1 and Figure 1 of Wu et al. (2018).
images: nips17
limit: 100
precision: fp32
eps: 15/255
surrogates: [resnet18.a1_in1k, resnet34.tv_in1k, resnet50.a1_in1k, densenet121.tv_in1k, mobilenetv2_100.ra_in1k]
attacks: [fgsm, "i-fgsm:steps=5,step_size=5/255"]
measures: capacity
