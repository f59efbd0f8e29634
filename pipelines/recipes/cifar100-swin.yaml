# couplformer train cifar100-swin data.path=<CIFAR-100>
# timm's Swin-T under `cifar100`. It wants one GPU.
# cifar100.yaml says which values are published. Our choice: the patches and windows, for a 16 x 16 first grid.
extends: cifar100
model:
  name: swin_tiny_patch4_window7_224
  patch_size: 2
  window_size: 4
  drop_path_rate: 0.1
  attn_drop_rate: 0.1
