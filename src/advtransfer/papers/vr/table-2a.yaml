title: Transfer between network depths on MNIST.
images: mnist
study:
  eps: 40/255
surrogates: [fnn0, fnn2, fnn4, fnn8]
victims: [fnn0, fnn2, fnn4, fnn8]
attacks:
  FGSM: fgsm
published:
  raw_rate:
    FGSM:
      fnn0: ['-', 62.9, 62.9, 64.4]
      fnn2: [52.9, '-', 48.3, 49.4]
      fnn4: [47.3, 43.1, '-', 44.8]
      fnn8: [31.2, 29.2, 29.0, '-']
