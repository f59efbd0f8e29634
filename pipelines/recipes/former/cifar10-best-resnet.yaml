# `cifar10-best-resnet` as it was up to version 0.2.0, for the runs, sweeps and workflows that began then. Never edit it.
extends: cifar10-best
model:
  name: whitened_resnet
train:
  epochs: 19
