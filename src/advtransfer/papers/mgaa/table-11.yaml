title: Cosine similarity between the perturbation and a victim's gradient.
images: nips17
study:
  eps: 16/255
  measures: perturbation-cosine
surrogates:
- Inceptionv3+Inceptionv4+InceptionResNetv2+ResNetv2-152+Ens3_Inceptionv3+Ens4_Inceptionv3+Ens_InceptionResNetv2+ResNetv2-101+MobileNetv2_1.0+PNasNet
victims: [Adv_Inceptionv3, NasNet_mobile, MobileNetv2_1.4]
attacks:
  TI-DIM: ti-dim:kernel_size=7,steps=40
  MGAA w/ TI-DIM: mgaa:base=ti-dim,kernel_size=7,tasks=40,inner_steps=5,train_models=5
result_table: perturbation-cosine
published:
  cosine:
    TI-DIM:
      zoo: [-0.104, -0.07, -0.084]
    MGAA w/ TI-DIM:
      zoo: [0.113, 0.071, 0.083]
