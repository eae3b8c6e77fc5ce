# Variations of the best settings of spaces 1 and 2, with reflection padding, on other images.
image_count: 60
batch_count: 8
batch_size: 4
eps: [16/255, 16/255, 8/255]
surrogates: [resnet34.tv_in1k]
victims: [google/vit-base-patch16-224, mobilenetv2_100.ra_in1k]
attack:
  steps: 50
  step_size: {any: [eps/5, eps]}
  method:
    part: ascent
    views:
      - {name: perturbation-scaling, any: [null, candidates.PerturbationScaling(min_scale=0.4)]}
      - {name: noise, any: [null, candidates.BlockNoise(max_sigma=1.5)]}
      - part: warp
        smallest: {any: [0.5, 0.7]}
        largest: {any: [0.8, 1.1]}
        degrees: {any: [20, 90]}
        stretch: {any: [1.0, 1.3]}
        shift: {any: [0.05, 0.4]}
        fill: mirror
        antialias: true
    edits: skip-gradient(gamma=0.6)
    loss: {part: candidates.SoftMargin, temperature: {any: [1, 8]}}
    update:
      - {name: blur, any: [null, blur(kernel_size=5)]}
      - {name: normalize, any: [null, normalize]}
      - momentum
      - steepest
