# couplformer sweep mean data.path=<CIFAR-10>
# Is our `mean` merge as accurate as the published ones? For two CPU cores; docs/evidence/studies.md has the result.
# The model has no convolution but its patches, so only attention mixes the cells.
recipe:
  data: {path: cifar10, image_size: 32, holdout: 0.1}
  model: {name: couplformer_micro}
  augment: {crop: true, flip: true, crop_padding: 2, label_smoothing: 0.1}
  train: {epochs: 2, batch_size: 128, optimizer: muon, lr: 8e-3, schedule: linear, warmup_epochs: 0.2, eval_every: 2}
conditions:
  pool: {model.merge: pool}
  mean: {model.merge: mean}
  concat: {model.merge: concat}
  uniform: {model.attention: couplformer.models.uniform:UniformAttention}
grid:
  model.heads: [1, 8]
seeds: [0, 1, 2]
report:
  speed_batch_size: 128
