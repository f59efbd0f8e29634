# couplformer train imagenet-swin data.path=<ImageNet-1k>
# timm's Swin-T under `imagenet`. It wants 8 GPUs of 24 GB.
# imagenet.yaml says which values are published. The drop path is Swin's own, and its own recipe also has CutMix.
extends: imagenet
model:
  name: swin_tiny_patch4_window7_224
  drop_path_rate: 0.2
