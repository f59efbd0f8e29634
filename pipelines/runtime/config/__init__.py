"""Recipes: their keys, how they are read, and the metrics that they can name."""
