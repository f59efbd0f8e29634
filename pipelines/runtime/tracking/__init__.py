"""MLflow: its stores, its runs and its model format."""
