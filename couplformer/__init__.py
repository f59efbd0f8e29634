"""Vision transformers with coupled attention. Importing this package registers its models with timm."""

from couplformer import analysis
from couplformer.errors import CouplformerError
from couplformer.inference import optimize_for_inference
from couplformer.models import Couplformer, coupled_attention
from couplformer.saved import load

__version__ = "0.1.0"
__all__ = ["Couplformer", "CouplformerError", "analysis", "coupled_attention", "load", "optimize_for_inference"]
