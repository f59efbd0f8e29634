# couplformer workflow quickstart
# A few minutes on any CPU, with nothing to download.
name: quickstart-workflow  # `couplformer train` has the folder `quickstart`
about: Coupled attention beside its full-attention twin, on scikit-learn's handwritten digits.
ray: {workers: 1, cpus_per_worker: 1}  # so that the two models train side by side
stages:
  data:
    run: prepare
    source: digits
  coupled:
    run: train
    recipe: quickstart
    data.path: ${data}
  full:
    run: train
    recipe: quickstart
    data.path: ${data}
    model.attention: full
  score:
    run: evaluate
    model: ${coupled}
    data: ${data}
  onnx:
    run: export
    model: ${coupled}
    data: ${data}
  attention:
    run: analyze
    models: ["${coupled}", "${full}"]
    data: ${data}
    images: 128
  speed:
    run: benchmark
    models: ["${full}", "${coupled}"]
    modes: [eager]
    sizes: [32, 64, 128]
    no_memory: true
  report:
    run: report
