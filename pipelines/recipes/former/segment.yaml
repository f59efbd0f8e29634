# `segment` as it was up to version 0.2.0, for the runs, sweeps and workflows that began then. Never edit it.
task: segmentation
data:
  path: masks
  image_size: 224
  holdout: auto
model:
  init: couplformer_tiny.swin_in1k
segmentation:
  min_scale: 0.7
  max_scale: 1.3
train:
  epochs: 4
  batch_size: 4
  lr: 2e-3
  layer_decay: 0.08
  schedule: linear
  warmup_steps: 20
  class_weights: balanced
  eval_every: 2
