from couplformer_settings.training import AugmentSettings, DistillSettings, TrainSettings

__all__ = ["AugmentSettings", "DistillSettings", "TrainSettings"]
