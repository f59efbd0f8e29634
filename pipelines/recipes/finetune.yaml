# couplformer train finetune data.path=<photographs> 'data.image_size=[H, W]'
# Fine-tunes on your own images; docs/guides/fine-tuning.md is the guide. A CPU will do for a few thousand of them.
# The model sees the whole picture: nothing is cropped, flipped or mixed unless you ask. All values are our choice.
data:
  path: photos
  fit: pad
  holdout: auto
model:
  init: resnet18.a1_in1k  # or any pretrained timm name, or one of your runs
augment:
  crop: false
  flip: false
train:
  epochs: 20
  batch_size: 32
  lr: 1e-3
  layer_decay: 0.85
  keep_best: macro_f1
  patience: 5
  threshold: true  # applies if there are two classes
