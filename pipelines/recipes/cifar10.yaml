# couplformer train cifar10 data.path=<CIFAR-10>
# The Couplformer paper's CIFAR recipe. It wants one GPU. `cifar10-vit` and `cifar10-swin` are its peers.
# Published: AdamW, its learning rate and decay, the batch, 200 epochs with 5 of warm-up, random crops and flips, and
#   the `paper` scale.
# From the authors' script: the cosine, the drop path, the attention dropout and the crops' padding.
# Our choice: the model's shape (the paper's is unconfirmed), 2-D sine positions, and no decay on biases and norms.
#   That script also has AutoAugment and smoothing, which the paper does not list: augment.auto_augment=true
#   augment.label_smoothing=0.1.
data:
  path: cifar10
  image_size: 32
model:
  name: couplformer_cifar
  scale: paper
  drop_path_rate: 0.1
  attn_drop_rate: 0.1
augment:
  crop: pad
  crop_padding: 4
  flip: true
train:
  epochs: 200
  warmup_epochs: 5
  batch_size: 128
  lr: 3e-4
  weight_decay: 0.03
  clip_grad: null
