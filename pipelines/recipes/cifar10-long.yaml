# couplformer train cifar10-long data.path=<CIFAR-10>
# `cifar10-fast` at about the size and length of CCT-7's recipe. It wants one GPU. All values are our choice: the width,
# the schedule and the regularisation are the usual ones for that size, and have not been tuned or run to the end.
extends: cifar10-fast
model:
  dim: 192
  depths: [3, 2]
  heads: [6, 12]
  drop_path_rate: 0.1
augment:
  crop_padding: 4
  auto_augment: true
  erase: 0.25
  mixup: 0.8
  cutmix: 1.0
train:
  epochs: 200
  batch_size: 256
  lr: 3e-3
  warmup_epochs: 5
  eval_every: 10
