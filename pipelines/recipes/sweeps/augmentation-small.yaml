# couplformer sweep augmentation-small data.path=<CIFAR-10>
# `augmentation` for two CPU cores, on CIFAR-10.
extends: augmentation
set:
  data.path: cifar10
  model: {dim: 64, depths: 6, heads: 4, drop_path_rate: 0}
  train: {epochs: 5, lr: 2e-3, warmup_epochs: 0.5, eval_every: 5}
seeds: [0]
report:
  differences: "CIFAR-10, width 64, 6 layers and 5 epochs; their architecture, schedule and normalisation are unknown."
