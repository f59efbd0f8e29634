# couplformer train cifar100 data.path=<CIFAR-100>
# The Couplformer paper gives one recipe for both CIFAR sets. It wants one GPU.
# Published: AdamW at 3e-4, decay 0.03, batch 128, 200 epochs with 5 of warm-up, crops and flips, the `paper` scale.
# The rest is from the authors' script or our choice, as cifar10.yaml says.
extends: cifar10
data:
  path: cifar100
