# couplformer sweep merges-small data.path=<CIFAR-10>
# `heads` for two CPU cores. docs/evidence/studies.md has its result.
extends: heads
set:
  model.dim: 64
  model.drop_path_rate: 0
  model.attn_drop_rate: 0
  train: {epochs: 3, lr: 2e-3, warmup_epochs: 0.5, eval_every: 3}
grid:
  model.depths: [6]
  model.heads: [1, 4, 32]
report:
  differences: >-
    Width 64 (the paper's is probably 256), 3 epochs at a learning rate of 2e-3 (its schedule is unknown), no dropout,
    and 2-D sine positions.
