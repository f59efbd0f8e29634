"""Save `google/vit-base-patch16-224` as a model folder, with its weights mapped onto timm's ViT.

python examples/import_google_vit.py models/vit-base
couplformer analyze models/vit-base --data imagenet/val --out vit-attention
"""

import sys
from pathlib import Path

import timm
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from timm.data import ImageNetInfo

from couplformer.preprocessing import Preprocessing
from couplformer.saved import ModelConfig, model_files

NAME = "vit_base_patch16_224"
OUTSIDE_BLOCKS = {
    "patch_embed.proj": "vit.embeddings.patch_embeddings.projection",
    "norm": "vit.layernorm",
    "head": "classifier",
}
IN_A_BLOCK = {
    "norm1": "layernorm_before",
    "attn.proj": "attention.output.dense",
    "norm2": "layernorm_after",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
}


def as_timm(theirs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    state = {"cls_token": theirs["vit.embeddings.cls_token"], "pos_embed": theirs["vit.embeddings.position_embeddings"]}
    for kind in ("weight", "bias"):
        state |= {f"{ours}.{kind}": theirs[f"{other}.{kind}"] for ours, other in OUTSIDE_BLOCKS.items()}
        for number in range(12):
            block = f"blocks.{number}"
            layer = f"vit.encoder.layer.{number}"
            state |= {f"{block}.{ours}.{kind}": theirs[f"{layer}.{other}.{kind}"] for ours, other in IN_A_BLOCK.items()}
            parts = [theirs[f"{layer}.attention.attention.{part}.{kind}"] for part in ("query", "key", "value")]
            state[f"{block}.attn.qkv.{kind}"] = torch.cat(parts)
    return state


def main(folder: Path) -> None:
    model = timm.create_model(NAME)
    model.load_state_dict(as_timm(load_file(hf_hub_download("google/vit-base-patch16-224", "model.safetensors"))))
    preprocessing = Preprocessing((224, 224), (0.5,) * 3, (0.5,) * 3, interpolation="bilinear", fit="squash")
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in model_files(model, ModelConfig(NAME, {}, preprocessing, ImageNetInfo().label_names())).items():
        (folder / name).write_bytes(content)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
