title: Targeted attacks on ImageNet.
images: nips17
study:
  eps: 16/255
  targeted: true
surrogates:
- Inceptionv3+Inceptionv4+InceptionResNetv2+ResNetv2-152+Ens3_Inceptionv3+Ens4_Inceptionv3+Ens_InceptionResNetv2+ResNetv2-101+MobileNetv2_1.0+PNasNet
victims: [Inceptionv3, Inceptionv4, InceptionResNetv2, ResNetv2-152, Ens3_Inceptionv3, Ens4_Inceptionv3, Ens_InceptionResNetv2,
  ResNetv2-101, MobileNetv2_1.0, PNasNet, Adv_Inceptionv3, NasNet_mobile, MobileNetv2_1.4, R&P, NIPS-r3]
attacks:
  MIM: mi-fgsm:steps=40
  MGAA w/ MIM: mgaa:base=mi-fgsm,tasks=40,inner_steps=5,train_models=5
  DIM: dim:probability=0.7,steps=40
  MGAA w/ DIM: mgaa:base=dim,probability=0.7,tasks=40,inner_steps=5,train_models=5
  TI-DIM: ti-dim:kernel_size=7,steps=40
  MGAA w/ TI-DIM: mgaa:base=ti-dim,kernel_size=7,tasks=40,inner_steps=5,train_models=5
published:
  raw_rate:
    MIM:
      zoo: [96.7, 80.8, 68.3, 59.7, 96.2, 97.0, 78.0, 65.5, 77.1, 38.5, 0.0, 6.9, 6.8, 0.3, 0.2]
    MGAA w/ MIM:
      zoo: [99.7, 99.2, 96.9, 93.5, 99.2, 99.7, 96.9, 94.9, 98.6, 84.7, 0.0, 19.9, 19.1, 1.8, 2.0]
    DIM:
      zoo: [84.7, 74.8, 70.1, 59.7, 74.2, 76.2, 47.9, 60.8, 73.4, 52.5, 0.8, 32.4, 30.4, 16.7, 16.8]
    MGAA w/ DIM:
      zoo: [99.4, 98.3, 96.3, 92.5, 96.4, 97.5, 87.9, 94.4, 97.3, 91.0, 3.5, 65.5, 62.7, 54.2, 53.6]
    TI-DIM:
      zoo: [54.8, 46.2, 39.0, 47.2, 39.5, 40.1, 32.1, 20.3, 49.6, 40.4, 39.6, 23.7, 14.5, 34.2, 26.6]
    MGAA w/ TI-DIM:
      zoo: [96.0, 90.3, 82.8, 88.6, 82.2, 83.0, 71.7, 91.5, 88.7, 80.4, 37.3, 40.7, 24.5, 44.4, 44.0]
