"""The commands, and everything that touches Ray or MLflow."""
