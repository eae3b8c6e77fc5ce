title: Attack success rate against the number of inner steps K.
images: nips17
study:
  eps: 16/255
surrogates:
- Inceptionv3+Inceptionv4+InceptionResNetv2+ResNetv2-152+Ens3_Inceptionv3+Ens4_Inceptionv3+Ens_InceptionResNetv2+ResNetv2-101+MobileNetv2_1.0+PNasNet
victims: [Inceptionv3, Inceptionv4, InceptionResNetv2, ResNetv2-152, Ens3_Inceptionv3, Ens4_Inceptionv3, Ens_InceptionResNetv2,
  ResNetv2-101, MobileNetv2_1.0, PNasNet, Adv_Inceptionv3, NasNet_mobile, MobileNetv2_1.4, R&P, NIPS-r3, CERTIFY]
attacks:
  K=1: mgaa:base=ti-dim,kernel_size=7,tasks=40,inner_steps=1,train_models=5
  K=2: mgaa:base=ti-dim,kernel_size=7,tasks=40,inner_steps=2,train_models=5
  K=5: mgaa:base=ti-dim,kernel_size=7,tasks=40,inner_steps=5,train_models=5
  K=8: mgaa:base=ti-dim,kernel_size=7,tasks=40,inner_steps=8,train_models=5
published:
  raw_rate:
    K=1:
      zoo: [99.1, 99.2, 97.7, 98.1, 98.7, 98.8, 97.2, 98.1, 98.6, 98.5, 96.3, 97.7, 97.5, 95.9, 96.3, 68.2]
    K=2:
      zoo: [99.5, 99.5, 98.9, 98.5, 99.2, 99.0, 98.2, 98.6, 99.0, 98.9, 97.4, 98.2, 98.3, 97.7, 97.6, 70.2]
    K=5:
      zoo: [99.9, 100.0, 99.7, 99.5, 99.8, 99.7, 98.9, 99.5, 99.5, 99.7, 98.6, 99.3, 99.1, 98.7, 98.6, 71.3]
    K=8:
      zoo: [100.0, 100.0, 99.9, 99.8, 99.9, 99.8, 99.4, 99.8, 99.6, 100.0, 99.1, 99.4, 99.5, 99.4, 99.3, 71.6]
