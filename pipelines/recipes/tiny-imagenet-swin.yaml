# couplformer train tiny-imagenet-swin data.path=<tiny-imagenet-200>
# timm's Swin-T under `tiny-imagenet`. It wants one GPU.
# tiny-imagenet.yaml says which values are published. Our choice: the patches and windows, for a 16 x 16 first grid.
extends: tiny-imagenet
model:
  name: swin_tiny_patch4_window7_224
  patch_size: 4
  window_size: 4
  drop_path_rate: 0.1
  attn_drop_rate: 0.1
