# couplformer train
# Handwritten digits from scikit-learn, so nothing is downloaded. Any CPU will do.
data:
  path: digits
model:
  name: couplformer_micro
augment:
  crop: false
  flip: false  # a mirrored digit is not that digit
train:
  epochs: 9
  batch_size: 32
  lr: 2e-3
