"""`python -m couplformer.check`: whether Couplformer works on this machine's GPU, and how fast."""
