"""From users' images to WebDataset shards, and from shards to batches."""
