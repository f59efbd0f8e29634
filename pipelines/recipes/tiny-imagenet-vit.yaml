# couplformer train tiny-imagenet-vit data.path=<tiny-imagenet-200>
# `tiny-imagenet` with ordinary attention and nothing else changed. It wants one GPU.
# tiny-imagenet.yaml says which values are published; this twin is our choice of a baseline.
extends: tiny-imagenet
model:
  attention: full
