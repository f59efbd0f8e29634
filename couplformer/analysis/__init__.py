"""Where attention looks: mean attention distance, entropy and self weight, per layer and head."""

from couplformer.analysis.capture import attention_maps, measure_locality
from couplformer.analysis.locality import Locality, coupled_locality, dense_locality

__all__ = ["Locality", "attention_maps", "coupled_locality", "dense_locality", "measure_locality"]
