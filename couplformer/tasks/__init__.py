"""A package for each task, with its model, its training, its answers and its ONNX form. `registry` finds them."""
