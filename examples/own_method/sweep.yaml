# In this folder: couplformer sweep sweep.yaml
name: own-method
recipe: quickstart
set: {data.holdout: 0.15}  # the methods are compared on val, and test stays untouched by the choice
conditions:
  baseline: {}
  near: {model.attention: {class: method:NearAttention, reach: 1}}
  focal: {train.loss: {class: method:focal_loss, gamma: 2}}
seeds: [0, 1, 2]
report: {curves: [loss, top1]}
