# couplformer train imagenet data.path=<ImageNet-1k>
# The Couplformer paper's ImageNet recipe for Couplformer-T; model.name=couplformer_small or couplformer_base gives -S
# or -B. It wants 8 GPUs of 24 GB. On fewer, gradients accumulate to the same batch.
# Published: AdamW, its learning rate and decay, the batch, 300 epochs with 20 of warm-up, the cosine, AutoAugment,
#   RandAugment, erasing, mixup, label smoothing, and the `paper` scale.
# Our choice, after Swin's recipe: the crops and flips, RandAugment's strength, the drop path and the clipping. Swin's
#   also has CutMix, which the paper does not list. The model's shape is the default of the authors' code.
#   Also ours: 2-D sine positions, and no decay on biases and norms.
data:
  path: imagenet
  image_size: 224
  decode: auto
model:
  name: couplformer_tiny
  scale: paper
  drop_path_rate: 0.2
augment:
  crop: resized
  flip: true
  auto_augment: imagenet
  rand_augment: rand-m9-mstd0.5-inc1
  erase: 0.25
  mixup: 0.8
  label_smoothing: 0.1
train:
  epochs: 300
  warmup_epochs: 20
  batch_size: 1024
  micro_batch_size: 128
  lr: 1e-3
  weight_decay: 0.05
  clip_grad: 5.0
