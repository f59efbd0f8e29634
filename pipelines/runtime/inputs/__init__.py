"""Opening the data sets and the models that a command names."""
