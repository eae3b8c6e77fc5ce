title: Untargeted attacks with T=40.
images: nips17
study:
  eps: 16/255
surrogates:
- Inceptionv3+Inceptionv4+InceptionResNetv2+ResNetv2-152+Ens3_Inceptionv3+Ens4_Inceptionv3+Ens_InceptionResNetv2+ResNetv2-101+MobileNetv2_1.0+PNasNet
victims: [Inceptionv3, Inceptionv4, InceptionResNetv2, ResNetv2-152, Ens3_Inceptionv3, Ens4_Inceptionv3, Ens_InceptionResNetv2,
  ResNetv2-101, MobileNetv2_1.0, PNasNet, Adv_Inceptionv3, NasNet_mobile, MobileNetv2_1.4, R&P, NIPS-r3, CERTIFY]
attacks:
  SI-NI: si-ni:steps=40
  MIM: mi-fgsm:steps=40
  MGAA w/ MIM: mgaa:base=mi-fgsm,tasks=40,inner_steps=8,train_models=5
  DIM: dim:probability=0.7,steps=40
  MGAA w/ DIM: mgaa:base=dim,probability=0.7,tasks=40,inner_steps=8,train_models=5
  TI-DIM: ti-dim:kernel_size=7,steps=40
  MGAA w/ TI-DIM: mgaa:base=ti-dim,kernel_size=7,tasks=40,inner_steps=8,train_models=5
published:
  raw_rate:
    SI-NI:
      zoo: [99.7, 97.5, 97.4, 96.3, 98.8, 98.6, 90.8, 95.6, 99.7, 98.2, 48.2, 90.8, 92.9, 50.6, 58.5, 38.9]
    MIM:
      zoo: [99.6, 99.7, 99.4, 98.7, 99.8, 99.8, 99.5, 99.0, 99.1, 98.2, 44.4, 92.6, 94.1, 65.4, 72.2, 34.4]
    MGAA w/ MIM:
      zoo: [100.0, 100.0, 100.0, 99.9, 100.0, 100.0, 100.0, 99.9, 99.9, 99.9, 52.0, 96.0, 96.9, 67.1, 74.9, 37.0]
    DIM:
      zoo: [99.4, 99.8, 99.5, 98.6, 99.4, 99.5, 98.5, 98.6, 98.9, 98.8, 79.4, 98.0, 98.3, 95.0, 95.3, 44.8]
    MGAA w/ DIM:
      zoo: [100.0, 100.0, 100.0, 99.9, 100.0, 100.0, 99.9, 99.9, 100.0, 99.9, 88.0, 99.9, 99.8, 98.9, 98.9, 49.3]
    TI-DIM:
      zoo: [98.9, 99.1, 98.2, 98.3, 98.9, 98.6, 97.3, 98.0, 98.1, 98.3, 96.3, 97.5, 97.5, 96.7, 96.8, 67.8]
    MGAA w/ TI-DIM:
      zoo: [100.0, 100.0, 99.9, 99.8, 99.9, 99.8, 99.4, 99.8, 99.6, 100.0, 99.1, 99.4, 99.5, 99.4, 99.0, 71.6]
