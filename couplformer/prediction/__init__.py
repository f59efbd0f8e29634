"""Asking a trained model about images: `couplformer.Predictor` and its parts."""
