# Targeted attacks on CIFAR-10. The model cards must be in the working directory.
image_count: 160
batch_size: 32
eps: [8/255, 16/255]
targeted: true
surrogates: [resnet20.yaml]
victims: [resnet44.yaml, lenet.yaml]
attack:
  steps: 50
  step_size: {any: [eps/8, eps/3]}
  method:
    part: ascent
    views:
      - {name: noise, any: [null, candidates.BlockNoise(max_sigma=1), candidates.BlockNoise(max_sigma=3)]}
      - part: warp
        smallest: {any: [0.7, 0.9]}
        largest: {any: [1.0, 1.2]}
        degrees: {any: [0, 15]}
        shift: {any: [0.03, 0.1]}
        flip: {any: [false, true]}
        fill: {any: [black, mirror]}
        antialias: {any: [false, true]}
      - {name: color-gain, any: [null, candidates.ColorGain(min_gain=0.4)]}
    edits:
      - {name: feature-mix, any: [null, feature-mix]}
      - {name: skip-gradient, any: [null, skip-gradient(gamma=0.6)]}
    loss: {part: candidates.SoftMargin, temperature: {any: [1, 8]}}
    update:
      - normalize
      - {part: momentum, decay: {any: [1.0, 0.9]}}
      - steepest
