"""Decoding and augmentation on the worker's device. Loader processes only read files and make the random draws."""
