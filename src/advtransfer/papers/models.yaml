# The models of the experiments, by the name in the paper.
#   model: the name to load.
#   train: the architecture, if the model must be trained first.
#   defense: the spec of the defense in front of the model.
#   note: how the model differs from the one in the paper.
resnet18: {model: resnet18.tv_in1k}
resnet34: {model: resnet34.tv_in1k}
resnet50: {model: resnet50.tv_in1k}
resnet101: {model: resnet101.tv_in1k}
resnet152: {model: resnet152.tv_in1k}
densenet121: {model: densenet121.tv_in1k}
densenet161: {model: densenet161.tv_in1k}
densenet169: {model: densenet169.tv_in1k}
densenet201: {model: densenet201.tv_in1k}
vgg11_bn: {model: vgg11_bn.tv_in1k}
vgg13_bn: {model: vgg13_bn.tv_in1k}
vgg16_bn: {model: vgg16_bn.tv_in1k}
vgg19_bn: {model: vgg19_bn.tv_in1k}
alexnet: {model: torchvision/alexnet.IMAGENET1K_V1}
squeezenet1_1: {model: torchvision/squeezenet1_1.IMAGENET1K_V1}

fnn0: {train: fnn0}
fnn2: {train: fnn2}
fnn4: {train: fnn4}
fnn8: {train: fnn8}
lenet: {train: lenet}
densenet: {train: densenet100}
resnet20: {model: advtransfer/resnet20.cifar10, note: different weights}
resnet44: {model: advtransfer/resnet44.cifar10, note: different weights}
resnet56: {model: advtransfer/resnet56.cifar10, note: different weights}

Inceptionv3: {model: inception_v3.tf_in1k}
Inceptionv4: {model: inception_v4.tf_in1k}
InceptionResNetv2: {model: inception_resnet_v2.tf_in1k}
ResNetv2-152: {model: resnet152.tv_in1k, note: a substitute model}
Ens3_Inceptionv3: {model: inception_v3.tv_in1k, note: a substitute model without adversarial training}
Ens4_Inceptionv3: {model: inception_v3.gluon_in1k, note: a substitute model without adversarial training}
Ens_InceptionResNetv2: {model: inception_resnet_v2.tf_ens_adv_in1k}
ResNetv2-101: {model: resnetv2_101.a1h_in1k, note: a substitute model}
MobileNetv2_1.0: {model: mobilenetv2_100.ra_in1k, note: a substitute model}
PNasNet: {model: pnasnet5large.tf_in1k, note: a substitute model}
Adv_Inceptionv3: {model: inception_v3.tf_adv_in1k}
NasNet_mobile: {model: nasnetalarge.tf_in1k, note: a substitute model}
MobileNetv2_1.4: {model: mobilenetv2_140.ra_in1k, note: a substitute model}
R&P: {model: inception_resnet_v2.tf_ens_adv_in1k, defense: resize-pad}
NIPS-r3: {model: inception_resnet_v2.tf_ens_adv_in1k, defense: nips-r3, note: a single model for all input transformations}
CERTIFY: {defense: "smoothing:sigma=0.25,samples=100", note: requires a model trained with Gaussian noise}

ResNet-18: {train: resnet18}
ResNetv2-18: {train: resnetv2-18}
GoogLeNet: {train: googlenet}
ResNeXt-29: {train: resnext29}
SENet-18: {train: senet18}
RegNetX-200mf: {train: regnetx-200mf}
DLA: {train: dla}
Shake-ResNet-26: {train: shake-resnet26}
Adv_ResNet-18: {train: adv-resnet18}
Adv_DenseNet-121: {train: adv-densenet121}
PyramidNet-164: {train: pyramidnet164}
CbamResNeXt: {train: cbam-resnext}
Adv_GoogLeNet: {train: adv-googlenet}
Adv_ResNet-18_ll: {train: adv-resnet18-ll}
k-WTA: {train: kwta}
GBZ: {train: gbz}
ADP: {train: adp}
