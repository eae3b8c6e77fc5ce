title: Ablation of the meta-train and meta-test steps.
images: nips17
study:
  eps: 16/255
surrogates:
- Inceptionv3+Inceptionv4+InceptionResNetv2+ResNetv2-152+Ens3_Inceptionv3+Ens4_Inceptionv3+Ens_InceptionResNetv2+ResNetv2-101+MobileNetv2_1.0+PNasNet
victims: [Inceptionv3, Inceptionv4, InceptionResNetv2, ResNetv2-152, Ens3_Inceptionv3, Ens4_Inceptionv3, Ens_InceptionResNetv2,
  ResNetv2-101, MobileNetv2_1.0, PNasNet, Adv_Inceptionv3, NasNet_mobile, MobileNetv2_1.4, R&P, NIPS-r3, CERTIFY]
attacks:
  MGAA w/o meta-train: mgaa-no-meta-train:base=ti-dim,kernel_size=7,tasks=40
  MGAA w/o meta-test: mgaa-no-meta-test:base=ti-dim,kernel_size=7,tasks=40
  MGAA: mgaa:base=ti-dim,kernel_size=7,tasks=40,inner_steps=8,train_models=5
published:
  raw_rate:
    MGAA w/o meta-train:
      zoo: [95.7, 93.7, 92.4, 96.0, 94.3, 93.1, 89.3, 96.3, 97.9, 96.2, 81.5, 89.4, 89.3, 81.8, 82.6, 52.5]
    MGAA w/o meta-test:
      zoo: [98.9, 99.1, 98.2, 98.3, 98.9, 98.6, 97.3, 98.0, 98.1, 98.3, 96.3, 97.5, 97.5, 96.7, 96.8, 67.8]
    MGAA:
      zoo: [100.0, 100.0, 99.9, 99.8, 99.9, 99.8, 99.4, 99.8, 99.6, 100.0, 99.1, 99.4, 99.5, 99.4, 99.0, 71.4]
