# `cifar10-best` as it was up to version 0.2.0, for the runs, sweeps and workflows that began then. Never edit it.
data:
  path: cifar10
  image_size: 32
model:
  name: couplformer_micro
  dim: 96
  depths: [3, 1]
  heads: 3
  mlp_ratio: 2.5
  stem: whitened
  local: true
augment:
  crop_padding: 3
  label_smoothing: 0.1
train:
  epochs: 16
  batch_size: 256
  optimizer: muon
  lr: 1e-2
  weight_decay: 0.2
  schedule: linear
  warmup_epochs: 0.5
  eval_every: 100
