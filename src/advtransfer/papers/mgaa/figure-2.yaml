title: Attack success rate against eps.
images: nips17
study:
  eps: [2/255, 4/255, 8/255, 12/255, 16/255]
surrogates:
- Inceptionv3+Inceptionv4+InceptionResNetv2+ResNetv2-152+Ens3_Inceptionv3+Ens4_Inceptionv3+Ens_InceptionResNetv2+ResNetv2-101+MobileNetv2_1.0+PNasNet
victims: [Inceptionv3, Inceptionv4, InceptionResNetv2, ResNetv2-152, Ens3_Inceptionv3, Ens4_Inceptionv3, Ens_InceptionResNetv2,
  ResNetv2-101, MobileNetv2_1.0, PNasNet, Adv_Inceptionv3, NasNet_mobile, MobileNetv2_1.4, R&P, NIPS-r3, CERTIFY]
attacks:
  TI-DIM: ti-dim:kernel_size=7,steps=40
  MGAA w/ TI-DIM: mgaa:base=ti-dim,kernel_size=7,tasks=40,inner_steps=5,train_models=5
result_table: sweep-eps
