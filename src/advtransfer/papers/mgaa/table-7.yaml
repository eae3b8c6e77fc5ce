title: Attack success rate against the number of tasks T.
images: nips17
study:
  eps: 16/255
surrogates:
- Inceptionv3+Inceptionv4+InceptionResNetv2+ResNetv2-152+Ens3_Inceptionv3+Ens4_Inceptionv3+Ens_InceptionResNetv2+ResNetv2-101+MobileNetv2_1.0+PNasNet
victims: [Inceptionv3, Inceptionv4, InceptionResNetv2, ResNetv2-152, Ens3_Inceptionv3, Ens4_Inceptionv3, Ens_InceptionResNetv2,
  ResNetv2-101, MobileNetv2_1.0, PNasNet, Adv_Inceptionv3, NasNet_mobile, MobileNetv2_1.4, R&P, NIPS-r3, CERTIFY]
attacks:
  T=10: mgaa:base=ti-dim,kernel_size=7,tasks=10,inner_steps=2,train_models=5
  T=20: mgaa:base=ti-dim,kernel_size=7,tasks=20,inner_steps=2,train_models=5
  T=30: mgaa:base=ti-dim,kernel_size=7,tasks=30,inner_steps=2,train_models=5
  T=40: mgaa:base=ti-dim,kernel_size=7,tasks=40,inner_steps=2,train_models=5
  T=60: mgaa:base=ti-dim,kernel_size=7,tasks=60,inner_steps=2,train_models=5
  T=80: mgaa:base=ti-dim,kernel_size=7,tasks=80,inner_steps=2,train_models=5
  T=120: mgaa:base=ti-dim,kernel_size=7,tasks=120,inner_steps=2,train_models=5
published:
  raw_rate:
    T=10:
      zoo: [98.7, 98.6, 97.9, 97.8, 98.4, 98.0, 96.4, 97.0, 97.7, 98.2, 94.5, 96.9, 96.7, 95.6, 95.8, 66.8]
    T=20:
      zoo: [99.1, 99.2, 98.5, 98.4, 99.1, 98.6, 97.7, 98.3, 98.5, 98.6, 96.1, 97.9, 97.9, 96.8, 97.0, 68.7]
    T=30:
      zoo: [99.3, 99.1, 98.7, 98.3, 99.1, 99.1, 98.0, 98.4, 99.0, 99.0, 97.1, 98.2, 98.2, 97.1, 97.0, 69.0]
    T=40:
      zoo: [99.5, 99.5, 98.9, 98.5, 99.2, 99.0, 98.2, 98.6, 99.0, 98.9, 97.4, 98.2, 98.3, 97.7, 97.6, 70.2]
    T=60:
      zoo: [99.5, 99.5, 99.2, 98.8, 99.2, 99.0, 98.3, 98.9, 98.9, 99.3, 97.8, 98.5, 98.5, 98.0, 98.3, 71.1]
    T=80:
      zoo: [99.5, 99.5, 99.3, 98.9, 99.3, 99.1, 98.2, 98.8, 99.1, 99.3, 97.9, 98.4, 98.7, 97.9, 97.9, 71.3]
    T=120:
      zoo: [99.7, 99.8, 99.3, 98.8, 99.4, 99.3, 98.5, 98.9, 99.2, 99.4, 98.2, 98.7, 98.6, 98.1, 98.3, 71.6]
