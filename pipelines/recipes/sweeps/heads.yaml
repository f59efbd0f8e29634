# couplformer sweep heads data.path=<CIFAR-10>
# The Couplformer paper's head-count ablation, with our `length` scale as a further axis: 72 trials, for GPUs.
# Published: the optimiser, batch, warm-up and augmentation. Our choice: 100 epochs (the paper says only "shortened"),
# one stage of width 256, and the dropout of the authors' script.
recipe:
  data: {path: cifar10, image_size: 32}
  model: {name: couplformer_cifar, drop_path_rate: 0.1, attn_drop_rate: 0.1}
  augment: {crop: true, flip: true}
  train: {epochs: 100, batch_size: 128, lr: 3e-4, weight_decay: 0.03, warmup_epochs: 5, clip_grad: null, eval_every: 10}
  analysis: {track: true}
grid:
  model.depths: [6, 10]
  model.merge: [concat, pool]
  model.scale: [paper, length]
  model.heads: [1, 2, 4, 8, 16, 32, 64, 128, 256]
report:
  metrics: [top1, early_entropy]
  source: "Couplformer (Lan and others, WACV 2023), CIFAR-10 top-1."
  differences: "The paper's schedule and width are unknown; ours are 100 epochs and 256. Our sine positions are 2-D."
  published:
    - metric: top1
      where: {model.depths: 10, model.merge: concat, model.scale: paper}
      by: model.heads
      values: {1: 22.85, 2: 26.39, 4: 29.62, 8: 38.11, 16: 75.91, 32: 90.32, 64: 90.64, 128: 91.01, 256: 91.23}
    - metric: top1
      where: {model.depths: 10, model.merge: pool, model.scale: paper}
      by: model.heads
      values: {1: 91.42, 2: 91.38, 4: 91.29, 8: 91.60, 16: 91.39, 32: 91.27, 64: 91.45, 128: 91.16, 256: 90.98}
    - metric: top1
      where: {model.depths: 6, model.merge: concat, model.scale: paper}
      by: model.heads
      values: {1: 49.87, 2: 34.73, 4: 43.52, 8: 75.31, 16: 89.98, 32: 91.41, 64: 91.25, 128: 91.13, 256: 90.91}
    - metric: top1
      where: {model.depths: 6, model.merge: pool, model.scale: paper}
      by: model.heads
      values: {1: 90.29, 2: 90.95, 4: 90.64, 8: 91.18, 16: 91.21, 32: 91.49, 64: 91.00, 128: 91.22, 256: 91.17}
