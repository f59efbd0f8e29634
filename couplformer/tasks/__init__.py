"""Tasks: each supplies the model, the loss and the metrics to the training loop."""
