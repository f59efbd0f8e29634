# couplformer sweep protocols
# Baseline against Modern on three data sets, for a ViT and for Couplformer: 36 trials, for GPUs.
# It expects Tiny-ImageNet in ./tiny-imagenet-200. Using ColorJitter there, and AutoAugment on CIFAR, is our choice.
extends: augmentation
conditions:
  cifar10-baseline: {data.path: cifar10}
  cifar10-modern: {data.path: cifar10, augment: {auto_augment: true, cutmix: 1.0, label_smoothing: 0.1}}
  cifar100-baseline: {data.path: cifar100}
  cifar100-modern: {data.path: cifar100, augment: {auto_augment: true, cutmix: 1.0, label_smoothing: 0.1}}
  tiny-baseline: {data.path: tiny-imagenet-200, data.image_size: 64}
  tiny-modern:
    data.path: tiny-imagenet-200
    data.image_size: 64
    augment: {color_jitter: 0.4, cutmix: 1.0, label_smoothing: 0.1}
report:
  effects: []
  published:
    - metric: min_mad
      where: {model.attention: full}
      by: condition
      values: {cifar100-baseline: 0.316, cifar100-modern: 0.008}
