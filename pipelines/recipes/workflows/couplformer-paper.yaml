# couplformer workflow couplformer-paper data.path=<CIFAR-10>
# The Couplformer paper on CIFAR-10, for GPUs: the head-count ablation, the attention maps beside a ViT's, and speed.
about: Couplformer (Lan and others, WACV 2023). Head counts on CIFAR-10, attention maps, speed and memory.
stages:
  data:
    run: prepare
    source: cifar10
  heads:
    run: sweep
    sweep: heads
    data.path: ${data}
  coupled:
    run: train
    recipe: cifar10
    data.path: ${data}
  full:
    run: train
    recipe: cifar10
    data.path: ${data}
    model.attention: full
  maps:
    run: analyze
    models: ["${coupled}", "${full}"]
    data: ${data}
  speed:
    run: benchmark
    preset: paper
  memory:
    run: benchmark
  onnx:
    run: export
    model: ${coupled}
    data: ${data}
  report:
    run: report
