# couplformer train tiny-imagenet data.path=<tiny-imagenet-200>
# It wants one GPU. Neither paper publishes a recipe for this set, so using the published CIFAR one is our choice, as
# are the 64 pixels (a 16 x 16 grid) and the crops' padding, which doubles with them.
extends: cifar10
data:
  path: tiny-imagenet-200
  image_size: 64
augment:
  crop_padding: 8
