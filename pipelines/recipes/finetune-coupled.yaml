# couplformer train finetune-coupled data.path=<photographs> 'data.image_size=[H, W]'
# As `finetune`, but from the pretrained Couplformer-T. docs/guides/fine-tuning.md is the guide. All values are our
# choice.
extends: finetune
model:
  init: couplformer_tiny.swin_in1k  # or couplformer_tiny.swin_in1k_all, for images much larger than 512 pixels
train:
  epochs: 10
  lr: 5e-4
  layer_decay: 0.75
