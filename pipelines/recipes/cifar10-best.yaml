# couplformer train cifar10-best data.path=<CIFAR-10>
# Our own recipe, for half an hour on two CPU cores. `cifar10-best-resnet` is its peer; docs/evidence/accuracy.md has
# the results.
data:
  path: cifar10
  image_size: 32
model:
  name: couplformer_micro
  dim: 96
  depths: [3, 1]
  heads: 3
  mlp_ratio: 2.5
  merge: mean
  stem: whitened
  local: true
augment:
  crop: true
  flip: true
  crop_padding: 3
  label_smoothing: 0.1
train:
  epochs: 20
  batch_size: 256
  optimizer: muon
  lr: 1e-2
  weight_decay: 0.2
  schedule: linear
  warmup_epochs: 0.5
  eval_every: 100  # the test images are scored once
