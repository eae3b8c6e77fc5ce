# The choices that the screening left undecided, and new candidates, at a larger pass budget.
image_count: 100
batch_count: 10
batch_size: 4
eps: [16/255, 16/255, 8/255]
surrogates: [resnet34.tv_in1k]
victims: [google/vit-base-patch16-224, mobilenetv2_100.ra_in1k]
attack:
  steps: 40
  step_size: eps/3
  method:
    part: ascent
    views:
      - {name: noise, any: [null, candidates.BlockNoise(max_sigma=2)]}
      - part: warp
        smallest: {any: [0.35, 0.6]}
        largest: 1.0
        degrees: {any: [5, 30]}
        shift: 0.05
        fill: {any: [black, mirror]}
        antialias: {any: [false, true]}
      - {name: color-gain, any: [null, candidates.ColorGain(min_gain=0.25)]}
    edits:
      - {name: pool-backward, any: [null, smooth-backward(start=fc)]}
      - {part: skip-gradient, gamma: {any: [0.4, 0.65]}}
    loss: {part: candidates.SoftMargin, temperature: {any: [1, 8]}}
    update:
      - {name: blur, any: [null, blur(kernel_size=5)]}
      - {name: signed-power, any: [null, candidates.SignedPower]}
      - {name: channel-mean-blend, any: [null, candidates.ChannelMeanBlend(weight=-0.7)]}
      - normalize
      - momentum
      - steepest
