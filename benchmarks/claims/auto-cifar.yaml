# auto on CIFAR-10, with and without the JPEG defense.
images: cifar10
skip: 1000
limit: 200
eps: 4/255
budget: 50
surrogate: advtransfer/resnet20.cifar10
victim: advtransfer/resnet56.cifar10
defenses: [none, jpeg]
attacks: [auto, mi-fgsm, "dim:probability=0.7", "ti-dim:kernel_size=7", vmi-fgsm, m-vr-igsm]
