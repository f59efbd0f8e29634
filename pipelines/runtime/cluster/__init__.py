"""Ray: joining a cluster, and placing work on it."""
