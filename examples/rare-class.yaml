# couplformer sweep examples/rare-class.yaml data.path=rare.csv
# What the settings for a rare class are worth, on the table that rare_class.py writes. Its own table is of `val`, on
# which all but `plain` make their choices: compare the trials with `evaluate --split test`.
recipe: cifar10-small
set: {train.epochs: 6}
conditions:
  plain: {}
  balanced: {train.keep_best: pr_auc, train.threshold: true, data.balanced: true}
  weights: {train.keep_best: pr_auc, train.threshold: true, train.class_weights: balanced}
report:
  metrics: [macro_f1, pr_auc, recall/airplane]
