# couplformer train cifar100-vit data.path=<CIFAR-100>
# `cifar100` with ordinary attention and nothing else changed. It wants one GPU.
# cifar100.yaml says which values are published; this twin is our choice of a baseline.
extends: cifar100
model:
  attention: full
