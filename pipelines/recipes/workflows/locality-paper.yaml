# couplformer workflow locality-paper data.path=<CIFAR-100>
# The study of locality under different training protocols, for GPUs: the ablation, then Baseline beside Modern.
about: >-
  Which part of the training protocol makes attention local (Santiago Toledo and Martínez, arXiv 2605.16390), in a ViT
  and in Couplformer.
stages:
  data:
    run: prepare
    source: cifar100
  ablation:
    run: sweep
    sweep: augmentation
    data.path: ${data}
  vit:
    run: analyze
    models:
      - ${ablation.baseline-attention=full-seed=0}
      - ${ablation.modern-attention=full-seed=0}
    data: ${data}
  couplformer:
    run: analyze
    models:
      - ${ablation.baseline-attention=coupled-seed=0}
      - ${ablation.modern-attention=coupled-seed=0}
    data: ${data}
  report:
    run: report
