# couplformer workflow sweep-to-paper
# A few minutes on any CPU, with nothing to download.
about: A learning rate is chosen on val. It is then trained for longer with two seeds, and scored on test.
stages:
  data:
    run: prepare
    source: digits
  search:
    run: sweep
    recipe: quickstart
    data.path: ${data}
    data.holdout: 0.15
    train.epochs: 3
    grid.train.lr: [2e-4, 2e-3]
  final:
    run: sweep
    recipe: ${search.best}
    train.epochs: 9
    seeds: [0, 1]
  report:
    run: report
