# couplformer sweep augmentation data.path=<CIFAR-100>
# Which part of the modern training protocol makes attention local, in a ViT and in Couplformer: 48 trials, for GPUs.
# The paper's architecture and schedule are unknown to us. Ours are our choice: `couplformer_cifar`, with the
# optimiser and schedule that the Couplformer paper gives for CIFAR.
recipe:
  data: {path: cifar100, image_size: 32}
  model: {name: couplformer_cifar, drop_path_rate: 0.1}
  augment: {crop: true, flip: true}
  train: {epochs: 200, batch_size: 128, lr: 3e-4, weight_decay: 0.03, warmup_epochs: 5, eval_every: 10}
  analysis: {track: true, images: 512}
conditions:
  baseline: {}
  plus-autoaugment: {augment.auto_augment: true}
  plus-cutmix: {augment.cutmix: 1.0}
  plus-smoothing: {augment.label_smoothing: 0.1}
  minus-autoaugment: {augment.cutmix: 1.0, augment.label_smoothing: 0.1}
  minus-cutmix: {augment.auto_augment: true, augment.label_smoothing: 0.1}
  minus-smoothing: {augment.auto_augment: true, augment.cutmix: 1.0}
  modern: {augment.auto_augment: true, augment.cutmix: 1.0, augment.label_smoothing: 0.1}
grid:
  model.attention: [full, coupled]
seeds: [0, 1, 2]
report:
  metrics: [top1, min_mad, early_mad, min_entropy, early_entropy]
  effects: [augment.auto_augment, augment.cutmix, augment.label_smoothing]
  source: "Santiago Toledo and Martínez (arXiv 2605.16390), a ViT on CIFAR-100."
  differences: "Their architecture, schedule and normalisation of MAD are unknown to us; ours are our choice."
  published:
    - {metric: min_mad, where: {model.attention: full, augment.cutmix: 0}, value: "at least 0.210"}
    - {metric: min_mad, where: {model.attention: full, augment.cutmix: 1}, value: "at most 0.024"}
    - {metric: min_mad, where: {model.attention: full}, by: condition, values: {baseline: 0.316, modern: 0.008}}
