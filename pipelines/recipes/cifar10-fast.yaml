# couplformer train cifar10-fast data.path=<CIFAR-10>
# Our own recipe, for two CPU cores; none of it is published. docs/evidence/accuracy.md has its result, and what each
# part adds.
data:
  path: cifar10
  image_size: 32
model:
  name: couplformer_micro
  dim: 64
  depths: [2, 3]
  heads: 4
  merge: mean
  stem: pooled
  local: true
augment:
  crop: true
  flip: true
  crop_padding: 2
  label_smoothing: 0.1
train:
  epochs: 8
  batch_size: 128
  optimizer: muon
  lr: 8e-3
  schedule: linear
  warmup_epochs: 0.3
  eval_every: 8  # the test images are scored once
