# `cifar10-fast` as it was up to version 0.2.0, for the runs, sweeps and workflows that began then. Never edit it.
data:
  path: cifar10
  image_size: 32
model:
  name: couplformer_micro
  dim: 64
  depths: [2, 3]
  heads: 4
  stem: pooled
  local: true
augment:
  crop_padding: 2
  label_smoothing: 0.1
train:
  epochs: 8
  batch_size: 128
  optimizer: muon
  lr: 8e-3
  schedule: linear
  warmup_epochs: 0.3
  eval_every: 8
