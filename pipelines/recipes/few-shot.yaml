# couplformer train few-shot data.path=<photographs>
# Fits a linear head on the features of a frozen backbone, for one to some hundreds of images a class. Cross-validation
# chooses its penalty and gives its score. Fifty images take about 20 seconds on one core.
# docs/guides/few-images.md is the guide. All values are our choice.
data:
  path: photos
  fit: pad
  holdout: 0
model:
  init: vit_small_patch14_dinov2.lvd142m  # or any pretrained timm name, or one of your runs
train:
  epochs: 0
  batch_size: 8
  class_weights: balanced  # with few images, a class's count says little about how common it is
  lr: 2e-5  # for the epochs of --more
