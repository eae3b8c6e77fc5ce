# Screens all candidate parts in one search space.
image_count: 100
batch_size: 4
surrogates: [resnet34.tv_in1k]
victims: [google/vit-base-patch16-224, mobilenetv2_100.ra_in1k]
attack:
  threat: {part: linf, eps: {any: [8/255, 16/255]}}
  steps: 24
  step_size: {any: [eps/8, eps/2]}
  method:
    part: candidates.RunnerUpAscent
    views:
      - name: perturbation-scaling
        any: [null, candidates.PerturbationScaling, "candidates.PerturbationScaling(grid_size=7,min_scale=0)"]
      - {name: noise, any: [null, candidates.BlockNoise(max_sigma=2), "candidates.BlockNoise(max_sigma=2,block_size=4)"]}
      - {name: block-shuffle, any: [null, null, "block-shuffle(samples=1,blocks=2)"]}
      - part: warp
        smallest: {any: [0.4, 0.7]}
        largest: {any: [1.0, 1.5]}
        degrees: {any: [10, 45]}
        shift: 0.1
        antialias: false
        bend: {any: [0, 0.1]}
        fill: {any: [black, mirror]}
      - {part: candidates.ColorGain, min_gain: {any: [1, 0.3]}, channel_jitter: {any: [0, 0.4]}}
    edits:
      - {name: relu-backward, any: [null, smooth-backward]}
      - {name: skip-gradient, any: [null, skip-gradient(gamma=0.6)]}
      - {name: feature-mix, any: [null, feature-mix]}
    loss: {name: loss, any: [candidates.SoftMargin, candidates.SoftMargin(temperature=8), candidates.RunnerUpMargin]}
    update:
      - {name: blur, any: [null, blur(kernel_size=7)]}
      - {name: signed-power, any: [null, candidates.SignedPower]}
      - {name: channel-mean-blend, any: [null, candidates.ChannelMeanBlend]}
      - normalize
      - {part: momentum, decay: {any: [1.0, 0.85]}}
      - steepest
