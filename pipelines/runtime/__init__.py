"""What the commands share: recipes, run folders, the cluster and tracking."""
