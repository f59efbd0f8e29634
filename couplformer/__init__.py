"""Vision transformers with coupled attention. Importing this package registers its models with timm."""

from typing import TYPE_CHECKING, Any

from couplformer import analysis
from couplformer.errors import CouplformerError
from couplformer.inference import optimize_for_inference
from couplformer.models import Couplformer, coupled_attention
from couplformer.saved import load

if TYPE_CHECKING:
    from couplformer.prediction.predictor import Predictor

__version__ = "0.3.0"
__all__ = [
    "Couplformer",
    "CouplformerError",
    "Predictor",
    "analysis",
    "coupled_attention",
    "load",
    "optimize_for_inference",
]


def __getattr__(name: str) -> Any:
    if name != "Predictor":
        raise AttributeError(f"module 'couplformer' has no attribute {name!r}")
    from couplformer.prediction.predictor import Predictor  # late, since the models alone need no decoder

    return Predictor
