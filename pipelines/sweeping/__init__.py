"""Sweeps: from a YAML file to trials on Ray Tune, and from their results to a table and plots."""
