# couplformer train imagenet-vit data.path=<ImageNet-1k>
# `imagenet` with ordinary attention and nothing else changed. It wants 8 GPUs of 24 GB.
# imagenet.yaml says which values are published; this twin is our choice of a baseline.
extends: imagenet
model:
  attention: full
