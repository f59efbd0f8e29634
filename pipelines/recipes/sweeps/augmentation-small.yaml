# couplformer sweep augmentation-small data.path=<CIFAR-10>
# `augmentation` for two CPU cores, on CIFAR-10. docs/studies.md has its result and its budget.
extends: augmentation
set:
  data.path: cifar10
  model: {dim: 48, depths: 4, heads: 3, drop_path_rate: 0}
  train: {epochs: 4, lr: 2e-3, warmup_epochs: 0.5, eval_every: 4}
seeds: [0]
report:
  differences: "CIFAR-10, width 48, 4 layers and 4 epochs; their architecture, schedule and normalisation are unknown."
