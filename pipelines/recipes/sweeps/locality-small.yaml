# couplformer sweep locality-small
# Whether CutMix makes attention local, in the cheapest setting that we found to grow local heads. For two CPU cores;
# docs/evidence/studies.md has its result.
#
# The prediction: CutMix lowers the least MAD by more than the seeds differ, in both models and under both protocols,
# but not to the published 0.024. Mixup, which mixes labels and not places, does not lower it.
recipe:
  data: {path: fashion-mnist, image_size: 28, mean: [0], std: [0.5]}  # faint, so that positions outweigh content
  model:
    name: couplformer_micro
    dim: 32
    depths: 2
    heads: 2
    merge: concat
    position: short_sine
    attention_init: subtract
    global_pool: avg
  augment: {crop: true, crop_padding: 2, flip: true}
  train: {epochs: 12, batch_size: 64, optimizer: muon, lr: 4e-3, weight_decay: 0.3, schedule: linear, warmup_steps: 50}
  analysis: {track: true}
conditions:
  baseline: {}
  plus-cutmix: {augment.cutmix: 1.0}
  plus-mixup: {augment.mixup: 1.0}  # CutMix's alpha, so the labels are mixed alike
  minus-cutmix: {augment.auto_augment: true, augment.label_smoothing: 0.1}
  modern: {augment.auto_augment: true, augment.cutmix: 1.0, augment.label_smoothing: 0.1}
grid:
  model.attention: [full, coupled]
seeds: [0, 1]
report:
  metrics: [top1, min_mad, early_mad, early_self_weight]
  curves: [min_mad]
  effects: [augment.cutmix, augment.mixup]
  source: "Santiago Toledo and Martínez (arXiv 2605.16390), a ViT on CIFAR-100."
  differences: "Fashion-MNIST, width 32, 2 layers and 12 epochs; their architecture, schedule and normalisation are unknown."
  published:
    - {metric: min_mad, where: {model.attention: full, condition: plus-cutmix}, value: "at most 0.024"}
    - {metric: min_mad, where: {model.attention: full, condition: minus-cutmix}, value: "at least 0.210"}
    - {metric: min_mad, where: {model.attention: full}, by: condition, values: {baseline: 0.316, modern: 0.008}}
