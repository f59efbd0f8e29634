# `finetune-coupled` as it was up to version 0.2.0, for the runs, sweeps and workflows that began then. Never edit it.
extends: finetune
model:
  init: couplformer_tiny.swin_in1k
train:
  epochs: 10
  lr: 5e-4
  layer_decay: 0.75
