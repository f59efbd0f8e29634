# couplformer train detect data.path=<boxes in COCO's, YOLO's or Pascal VOC's format>
# Fine-tunes a small pretrained backbone on your own boxes, in minutes on a CPU; docs/guides/detection.md is the guide.
# The scale, the crops, the tiles and the length of an epoch follow from the data. All values are our choice.
task: detection
data:
  path: boxes
  holdout: auto
model:
  init: mobilenetv4_conv_small.e2400_r224_in1k  # or any pretrained timm name, or one of your runs
detection:
  head: centres
  channels: 48
  min_scale: 0.8
  max_scale: 1.25
train:
  epochs: 6
  batch_size: 2
  lr: 4e-3
  layer_decay: 0.1  # the backbone's share of that rate
  schedule: linear
  warmup_steps: 30
  eval_every: 3
