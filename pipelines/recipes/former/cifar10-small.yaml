# `cifar10-small` as it was up to version 0.2.0, for the runs, sweeps and workflows that began then. Never edit it.
data:
  path: cifar10
  image_size: 32
model:
  name: couplformer_micro
  dim: 96
  stem: conv
train:
  epochs: 5
  batch_size: 128
  lr: 2e-3
  warmup_epochs: 0.5
