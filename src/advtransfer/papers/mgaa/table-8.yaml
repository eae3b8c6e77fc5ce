title: Attack success rate against the number of meta-train models n.
images: nips17
study:
  eps: 16/255
surrogates:
- Inceptionv3+Inceptionv4+InceptionResNetv2+ResNetv2-152+Ens3_Inceptionv3+Ens4_Inceptionv3+Ens_InceptionResNetv2+ResNetv2-101+MobileNetv2_1.0+PNasNet
victims: [Inceptionv3, Inceptionv4, InceptionResNetv2, ResNetv2-152, Ens3_Inceptionv3, Ens4_Inceptionv3, Ens_InceptionResNetv2,
  ResNetv2-101, MobileNetv2_1.0, PNasNet, Adv_Inceptionv3, NasNet_mobile, MobileNetv2_1.4, R&P, NIPS-r3, CERTIFY]
attacks:
  n=3: mgaa:base=ti-dim,kernel_size=7,tasks=40,inner_steps=5,train_models=3
  n=4: mgaa:base=ti-dim,kernel_size=7,tasks=40,inner_steps=5,train_models=4
  n=5: mgaa:base=ti-dim,kernel_size=7,tasks=40,inner_steps=5,train_models=5
  n=6: mgaa:base=ti-dim,kernel_size=7,tasks=40,inner_steps=5,train_models=6
  n=7: mgaa:base=ti-dim,kernel_size=7,tasks=40,inner_steps=5,train_models=7
  n=8: mgaa:base=ti-dim,kernel_size=7,tasks=40,inner_steps=5,train_models=8
  n=9: mgaa:base=ti-dim,kernel_size=7,tasks=40,inner_steps=5,train_models=9
published:
  raw_rate:
    n=3:
      zoo: [99.9, 99.6, 99.7, 99.1, 99.5, 99.6, 99.0, 99.0, 99.4, 99.4, 98.6, 98.8, 98.8, 98.6, 98.6, 70.3]
    n=4:
      zoo: [99.5, 99.9, 99.9, 99.4, 99.7, 99.5, 99.1, 99.4, 99.3, 99.6, 98.7, 99.1, 98.9, 99.0, 98.8, 70.6]
    n=5:
      zoo: [99.9, 100.0, 99.7, 99.5, 99.8, 99.7, 98.9, 99.5, 99.5, 99.7, 98.6, 99.3, 99.1, 98.7, 98.6, 71.3]
    n=6:
      zoo: [99.8, 99.9, 99.6, 99.5, 99.9, 99.8, 99.1, 99.6, 99.4, 99.7, 98.7, 99.1, 99.2, 98.7, 98.8, 71.6]
    n=7:
      zoo: [99.9, 99.9, 99.7, 99.5, 99.7, 99.8, 99.1, 99.4, 99.4, 99.6, 98.9, 99.3, 99.2, 98.7, 98.8, 72.2]
    n=8:
      zoo: [99.9, 100.0, 99.8, 99.7, 99.9, 99.8, 99.1, 99.6, 99.4, 99.7, 98.8, 99.3, 99.3, 99.0, 99.0, 71.9]
    n=9:
      zoo: [99.9, 100.0, 99.8, 99.7, 99.9, 99.8, 99.3, 99.5, 99.4, 99.8, 98.6, 99.3, 99.2, 99.1, 99.0, 72.0]
