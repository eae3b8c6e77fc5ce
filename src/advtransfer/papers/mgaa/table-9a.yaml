title: Untargeted attacks with T=10.
images: nips17
study:
  eps: 16/255
surrogates:
- Inceptionv3+Inceptionv4+InceptionResNetv2+ResNetv2-152+Ens3_Inceptionv3+Ens4_Inceptionv3+Ens_InceptionResNetv2+ResNetv2-101+MobileNetv2_1.0+PNasNet
victims: [Inceptionv3, Inceptionv4, InceptionResNetv2, ResNetv2-152, Ens3_Inceptionv3, Ens4_Inceptionv3, Ens_InceptionResNetv2,
  ResNetv2-101, MobileNetv2_1.0, PNasNet, Adv_Inceptionv3, NasNet_mobile, MobileNetv2_1.4, R&P, NIPS-r3, CERTIFY]
attacks:
  SI-NI: si-ni:steps=10
  MIM: mi-fgsm:steps=10
  MGAA w/ MIM: mgaa:base=mi-fgsm,tasks=10,inner_steps=8,train_models=5
  DIM: dim:probability=0.7,steps=10
  MGAA w/ DIM: mgaa:base=dim,probability=0.7,tasks=10,inner_steps=8,train_models=5
  TI-DIM: ti-dim:kernel_size=7,steps=10
  MGAA w/ TI-DIM: mgaa:base=ti-dim,kernel_size=7,tasks=10,inner_steps=8,train_models=5
published:
  raw_rate:
    SI-NI:
      zoo: [99.6, 96.5, 96.1, 94.4, 98.8, 99.1, 92.4, 93.9, 99.0, 97.2, 43.0, 88.3, 90.5, 49.3, 53.1, 38.1]
    MIM:
      zoo: [99.4, 99.5, 99.2, 98.2, 99.5, 99.8, 99.1, 98.6, 98.7, 97.7, 44.1, 91.5, 93.9, 66.0, 70.3, 34.9]
    MGAA w/ MIM:
      zoo: [100.0, 100.0, 100.0, 99.8, 100.0, 100.0, 100.0, 99.5, 99.8, 99.3, 46.5, 95.3, 97.0, 68.2, 73.9, 37.4]
    DIM:
      zoo: [99.5, 99.7, 99.4, 98.6, 99.5, 99.6, 98.5, 98.5, 98.8, 98.8, 78.5, 98.1, 98.3, 95.4, 87.7, 44.7]
    MGAA w/ DIM:
      zoo: [100.0, 100.0, 100.0, 99.6, 99.9, 99.8, 98.9, 99.6, 99.7, 99.6, 79.9, 99.3, 99.4, 96.5, 97.3, 48.7]
    TI-DIM:
      zoo: [98.5, 98.5, 97.3, 97.2, 98.0, 97.7, 95.8, 97.1, 97.1, 97.7, 93.3, 96.3, 95.7, 95.1, 94.9, 67.8]
    MGAA w/ TI-DIM:
      zoo: [99.8, 99.9, 99.7, 99.4, 99.7, 99.5, 98.9, 99.3, 99.3, 99.3, 98.4, 99.0, 99.0, 98.6, 98.7, 70.5]
