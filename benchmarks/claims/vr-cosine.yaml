# Figure 2b of Wu et al. (2018), with more samples on fewer images.
images: nips17
limit: 32
precision: fp32
surrogate: resnet34.tv_in1k
victim: densenet121.tv_in1k
attack: noise
measure: gradient-cosine:samples=[1,20,50,100],sigma=15/255
