# couplformer train imagenet-distill data.path=<ImageNet-1k>
# Trains every weight of the all-coupled Couplformer-T towards Swin-T, which it was converted from. It wants 8 GPUs.
# All values are our choice. The recipe has been neither tuned nor run.
data:
  path: imagenet
  crop_pct: 0.9
model:
  init: couplformer_tiny.swin_in1k_all
  drop_path_rate: 0.1
distill:
  teacher: swin_tiny_patch4_window7_224.ms_in1k
  labels: 0.25
  features: 4
augment:
  crop: resized
  flip: true
  rand_augment: rand-m9-mstd0.5-inc1
  mixup: 0.8
  cutmix: 1.0
  label_smoothing: 0.1
train:
  epochs: 30
  warmup_epochs: 1
  batch_size: 1024
  micro_batch_size: 128
  lr: 3e-4
  weight_decay: 0.05
  clip_grad: 5.0
  ema: 0.9998
