# couplformer sweep fast-peers data.path=<CIFAR-10>
# What `cifar10-fast` is compared with. The epochs are fitted to each model's speed on two CPU cores: the published
# architecture and recipe get 30 minutes, and the other two get the time that `cifar10-fast` takes.
recipe:
  data: {path: cifar10, image_size: 32}
  augment: {crop: true, flip: true}
  train: {batch_size: 128}
conditions:
  published:
    model: {name: couplformer_cifar, dim: 128, depths: 4, scale: paper, drop_path_rate: 0.1, attn_drop_rate: 0.1}
    train: {epochs: 15, eval_every: 15, warmup_epochs: 0.375, lr: 3e-4, weight_decay: 0.03, clip_grad: null}
  twin:
    model: {name: couplformer_micro, dim: 64, depths: [2, 3], heads: 4, stem: pooled, local: true, attention: full}
    augment: {crop_padding: 2, label_smoothing: 0.1}
    train: {epochs: 8, eval_every: 8, warmup_epochs: 0.3, optimizer: muon, lr: 8e-3, schedule: linear}
  resnet:
    model: {name: resnet10t, output_stride: 8, channels: [32, 64, 96, 128]}
    augment: {crop_padding: 2, label_smoothing: 0.1}
    train: {epochs: 12, eval_every: 12, warmup_epochs: 0.3, optimizer: muon, lr: 8e-3, schedule: linear}
