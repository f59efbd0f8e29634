"""The settings that both the training loop and the commands read.

They are a package of their own because importing anything from `couplformer` imports PyTorch, which takes seconds.
"""
