# Targeted attacks, on few images: the targeted margin has a lower variance than the untargeted one.
image_count: 100
batch_count: 3
batch_size: 4
eps: [16/255, 16/255, 8/255]
targeted: true
surrogates: [resnet34.tv_in1k]
victims: [google/vit-base-patch16-224, mobilenetv2_100.ra_in1k]
attack:
  steps: 70
  step_size: {any: [eps/8, eps/3]}
  method:
    part: ascent
    views:
      - part: warp
        smallest: {any: [0.45, 0.75]}
        largest: {any: [1.0, 1.5]}
        degrees: 10
        shift: 0.05
        flip: {any: [false, true]}
        antialias: true
        fill: mirror
      - {name: color-gain, any: [null, candidates.ColorGain(min_gain=0.4)]}
    edits:
      - {name: feature-mix, any: [null, feature-mix]}
      - {name: skip-gradient, any: [null, skip-gradient(gamma=0.65)]}
    loss: {part: candidates.SoftMargin, temperature: {any: [1, 8]}}
    update:
      - {name: blur, any: [null, blur(kernel_size=5)]}
      - normalize
      - {part: momentum, decay: {any: [1.0, 0.9]}}
      - steepest
