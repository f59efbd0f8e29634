# `fast-ablation` as it was up to version 0.2.0, for the sweeps and workflows that began then. Never edit it.
recipe: cifar10-fast
set:
  data.holdout: 0.1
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
