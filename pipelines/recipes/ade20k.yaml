# couplformer train ade20k data.path=<ADEChallengeData2016>
# UPerNet on Couplformer-T, by the protocol under which Swin-T has a published mIoU of 0.445. It wants 8 GPUs, and
# has not been run. For Swin-T: model.init=swin_tiny_patch4_window7_224.ms_in1k
# As for Swin: the head, the crops, the scales, the batch, AdamW with its rate and decay, the schedule, the drop path.
# Our choice: group norm in the head, and colour jitter without hue.
task: segmentation
data:
  path: ADEChallengeData2016
  image_size: 512
  ignore: 0
model:
  init: couplformer_tiny.swin_in1k
  drop_path_rate: 0.3
augment:
  flip: true
  color_jitter: 0.4
segmentation:
  head: upernet
  channels: 512
  short_side: 512
  tile: 2048  # so that an image is scored in one pass
train:
  epochs: 127
  max_steps: 160000
  batch_size: 16
  micro_batch_size: 2
  lr: 6e-5
  weight_decay: 0.01
  schedule: linear
  warmup_steps: 1500
  clip_grad: null
  eval_every: 13
