"""The pretrained names: Swin-T's published weights, converted on loading, plus the corrections in `fitted/`."""

import contextlib
import gzip
from collections.abc import Iterator
from importlib import resources
from typing import Any

import timm
import torch
from timm.models.swin_transformer import checkpoint_filter_fn
from torch import Tensor, nn

from couplformer.conversion import corrections
from couplformer.conversion.swin import arguments_like, converted_weights
from couplformer.errors import CouplformerError

SWIN = "swin_tiny_patch4_window7_224.ms_in1k"
# By timm's tag: how many stages are coupled, and their merge.
SHAPES = {"swin_in1k": (2, "concat"), "swin_in1k_all": (4, "concat"), "swin_in1k_fast": (2, "mean")}
FITTED_FOR = {"stem": "patch", "local": False}  # besides Swin's shape
WRONG_ARGUMENTS = (TypeError, ValueError, KeyError, RuntimeError)


def tag_in(pretrained_cfg: Any) -> str | None:
    """Find one of our tags in what timm passes on: the tag itself, or a whole configuration."""
    if isinstance(pretrained_cfg, dict):
        pretrained_cfg = pretrained_cfg.get("tag")
    tag = getattr(pretrained_cfg, "tag", pretrained_cfg)
    return tag if tag in SHAPES else None


class Converted:
    def __init__(self, tag: str) -> None:
        self.tag = tag
        with torch.device("meta"):
            self.swin: Any = timm.create_model(SWIN)
        self.arguments = arguments_like(self.swin, *SHAPES[tag]) | FITTED_FOR

    def check_arguments(self, given: dict[str, Any]) -> None:
        """Refuse arguments that the weights do not fit. Mean pooling has no weights, so it may be turned off."""
        for name, value in given.items():
            value = list(value) if isinstance(value, tuple) else value
            if value != self.arguments.get(name, value) and (name, value) != ("global_pool", ""):
                raise CouplformerError(f"the weights {self.tag} need {name}={self.arguments[name]!r}, not {value!r}")

    def weights(self, downloaded: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
        if "stem.proj.weight" in downloaded:  # the user's own file, which is already a Couplformer's
            return downloaded
        weights = converted_weights(self.swin, checkpoint_filter_fn(downloaded, self.swin), self.arguments)
        fitted = resources.files(__package__) / "fitted" / f"{self.tag}.safetensors.gz"
        return corrections.corrected(weights, gzip.decompress(fitted.read_bytes()))

    @contextlib.contextmanager
    def explained_download(self, cache_dir: object) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the hub's client raises OSError, and passes on its HTTP library's own kinds
            if isinstance(error, WRONG_ARGUMENTS) and not isinstance(error, OSError):
                raise
            from huggingface_hub.constants import HF_HUB_CACHE

            raise CouplformerError(
                f"couplformer_tiny.{self.tag} needs Swin-T's weights (114 MB), and could not get them. On a machine "
                f"with a network, run `hf download timm/{SWIN} model.safetensors`, and copy the folder "
                f"models--timm--{SWIN} from its cache into {cache_dir or HF_HUB_CACHE}. In Python you may pass "
                f"pretrained_cfg_overlay={{'file': 'model.safetensors'}}. The cause: {' '.join(str(error).split())}"
            ) from error
