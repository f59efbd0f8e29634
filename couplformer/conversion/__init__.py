"""Making a Couplformer from a pretrained Swin. docs/reference/models.md describes the method."""
