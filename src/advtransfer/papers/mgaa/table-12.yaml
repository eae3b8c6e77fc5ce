title: The smallest successful perturbation. The paper names no victim, so each black-box victim is compared with its value.
images: nips17
study:
  eps: 16/255
  measures: least-perturbation
surrogates:
- Inceptionv3+Inceptionv4+InceptionResNetv2+ResNetv2-152+Ens3_Inceptionv3+Ens4_Inceptionv3+Ens_InceptionResNetv2+ResNetv2-101+MobileNetv2_1.0+PNasNet
victims: [Adv_Inceptionv3, NasNet_mobile, MobileNetv2_1.4]
attacks:
  TI-DIM: ti-dim:kernel_size=7,steps=40
  MGAA w/ TI-DIM: mgaa:base=ti-dim,kernel_size=7,tasks=40,inner_steps=5,train_models=5
result_table: least-perturbation
published:
  linf:
    TI-DIM:
      zoo: [7.4576, 7.4576, 7.4576]
    MGAA w/ TI-DIM:
      zoo: [4.296, 4.296, 4.296]
  l1:
    TI-DIM:
      zoo: [5.3112, 5.3112, 5.3112]
    MGAA w/ TI-DIM:
      zoo: [3.1203, 3.1203, 3.1203]
  l2:
    TI-DIM:
      zoo: [9.8975, 9.8975, 9.8975]
    MGAA w/ TI-DIM:
      zoo: [5.8767, 5.8767, 5.8767]
