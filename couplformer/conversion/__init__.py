"""Making a Couplformer from a pretrained Swin. docs/pretrained.md describes the method."""
