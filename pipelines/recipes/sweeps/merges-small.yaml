# couplformer sweep merges-small data.path=<CIFAR-10>
# `heads-small` with both merges, and shorter. docs/evidence/studies.md has its result.
extends: heads-small
set:
  train: {epochs: 3, eval_every: 3}
grid:
  model.merge: [concat, pool]
report:
  differences: >-
    Width 64 (the paper's is probably 256), 3 epochs at a learning rate of 2e-3 (its schedule is unknown), no dropout,
    and 2-D sine positions.
