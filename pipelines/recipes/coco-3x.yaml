# couplformer train coco-3x data.path=<COCO 2017> model.init=<an ImageNet run> augment.flip=true
# `coco` on the usual "3x" schedule of 36 epochs. It wants 8 GPUs; on fewer, gradients accumulate.
# For Swin-T: model.name=swin_tiny_patch4_window7_224 model.init=swin_tiny_patch4_window7_224.ms_in1k
# Published: AdamW, its learning rate and decay, the batch, several scales up to a short side of 800, and "3x".
# As for Swin's detector: Mask R-CNN, the warm-up, the drops of the learning rate, and the other limits of the sides.
# Our choice: the drop path, and no decay on biases and norms.
extends: coco
train:
  epochs: 36  # the rate drops after 27 and 33
