# couplformer train cifar10-swin data.path=<CIFAR-10>
# timm's Swin-T under `cifar10`. It wants one GPU.
# cifar10.yaml says which values are published. Our choice: the patches and windows, for a 16 x 16 first grid.
extends: cifar10
model:
  name: swin_tiny_patch4_window7_224
  patch_size: 2
  window_size: 4
  drop_path_rate: 0.1
  attn_drop_rate: 0.1
