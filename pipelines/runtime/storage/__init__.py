"""The folders and files under `storage`."""
