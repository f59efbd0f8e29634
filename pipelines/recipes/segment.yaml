# couplformer train segment data.path=<images and masks> data.ignore=<the masks' value for "unlabelled">
# Fine-tunes the pretrained Couplformer-T on your own masks; docs/guides/segmentation.md is the guide. All values are
# our choice.
task: segmentation
data:
  path: masks
  image_size: 224  # of the training crops; whole images are scored
  holdout: auto
model:
  init: couplformer_tiny.swin_in1k  # or any pretrained timm name, or one of your runs
segmentation:
  min_scale: 0.7
  max_scale: 1.3
train:
  epochs: 4  # each takes a crop of every image, or several of few or large ones (data.repeats)
  batch_size: 4
  lr: 2e-3
  layer_decay: 0.08  # the backbone's share of that rate
  schedule: linear
  warmup_steps: 20
  class_weights: balanced
  eval_every: 2
