"""The attention, the network and their timm registration."""

from couplformer.models import registry, whitened_resnet
from couplformer.models.attention import coupled_attention
from couplformer.models.network import Couplformer

__all__ = ["Couplformer", "coupled_attention", "registry", "whitened_resnet"]
