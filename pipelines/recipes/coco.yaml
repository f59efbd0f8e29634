# couplformer train coco data.path=<COCO 2017> model.init=<an ImageNet run> augment.flip=true
# Mask R-CNN on Couplformer-T, as the Couplformer paper states it. It wants 8 GPUs; on fewer, gradients accumulate.
# For Swin-T: model.name=swin_tiny_patch4_window7_224 model.init=swin_tiny_patch4_window7_224.ms_in1k
# Published: AdamW, its learning rate and decay, the batch, several scales up to a short side of 800, and 9 epochs.
# As for Swin's detector: Mask R-CNN, the warm-up, the drops of the learning rate, and the other limits of the sides.
# Our choice: the drop path, and no decay on biases and norms.
# Ask for flips on COCO itself. On your own data they would corrupt classes that come as left and right.
task: detection
data:
  path: coco
  image_size: [800, 1333]
model:
  name: couplformer_tiny
  drop_path_rate: 0.1
detection:
  min_scale: 0.6  # short sides from 480
train:
  epochs: 9
  batch_size: 16
  micro_batch_size: 2
  lr: 1e-4
  weight_decay: 0.05
  warmup_steps: 500
  lr_drops: [0.75, 0.916667]  # the same shares as after 27 and 33 of 36 epochs
  clip_grad: null
