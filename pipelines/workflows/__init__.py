"""Workflows: a graph of stages, each keyed by its settings and inputs, scheduled on Ray."""
