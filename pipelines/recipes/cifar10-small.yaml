# couplformer train cifar10-small data.path=<CIFAR-10>
# A Couplformer that two CPU cores train in minutes. All values are our choice; docs/evidence/accuracy.md has its result.
data:
  path: cifar10
  image_size: 32
model:
  name: couplformer_micro
  dim: 96
  stem: conv
augment:
  crop: true
  flip: true
train:
  epochs: 5
  batch_size: 128
  lr: 2e-3
  warmup_epochs: 0.5
