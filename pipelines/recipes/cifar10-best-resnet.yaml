# couplformer train cifar10-best-resnet data.path=<CIFAR-10>
# `cifar10-best` with residual convolutions in place of its coupled blocks, for as many epochs as fit into the same time.
extends: cifar10-best
model:
  name: whitened_resnet
train:
  epochs: 23
