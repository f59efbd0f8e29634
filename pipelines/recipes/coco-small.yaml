# couplformer train coco-small data.path=<a set in COCO's format>
# A Mask R-CNN small enough for a CPU, to try a data set with. All values are our choice.
task: detection
data:
  path: coco
  image_size: [192, 256]
model:
  name: couplformer_micro
  dim: 32
  depths: [1, 1, 1]
  heads: [2, 4, 8]
  stem: conv
detection:
  min_scale: 1
  channels: 32
  smallest_anchor: 12
  proposals: 128
  sampled_boxes: 64
train:
  epochs: 12
  batch_size: 2
  lr: 2e-3
  warmup_steps: 50
