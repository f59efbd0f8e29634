# couplformer sweep fast-ablation data.path=<CIFAR-10>
# What each part of `cifar10-fast` adds, on held-out training images. One epoch each, for two CPU cores.
recipe: cifar10-fast
set:
  data.holdout: 0.1
  model.merge: pool  # as it was when these choices were made
  train: {epochs: 1, warmup_epochs: 0.1, eval_every: 1}
conditions:
  all: {}
  patch-stem: {model.stem: patch}
  adamw: {train.optimizer: adamw, train.lr: 3e-3}
  no-local: {model.local: false}
  cosine: {train.schedule: cosine}
  concat: {model.merge: concat}
  8-heads: {model.heads: 8}
  half-lr: {train.lr: 4e-3}
