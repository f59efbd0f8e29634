# couplformer sweep augmentation-small data.path=<CIFAR-10>
# `augmentation` for two CPU cores, on CIFAR-10. Its models grow no local heads; those of `locality-small` do.
extends: augmentation
set:
  data.path: cifar10
  model: {dim: 32, depths: 3, heads: 2, drop_path_rate: 0}
  train: {epochs: 4, lr: 2e-3, warmup_epochs: 0.5, eval_every: 4}
seeds: [0]
report:
  differences: "CIFAR-10, width 32, 3 layers and 4 epochs; their architecture, schedule and normalisation are unknown."
