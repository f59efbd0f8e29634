# couplformer train cifar10-vit data.path=<CIFAR-10>
# `cifar10` with ordinary attention and nothing else changed. It wants one GPU.
# cifar10.yaml says which values are published; this twin is our choice of a baseline.
extends: cifar10
model:
  attention: full
