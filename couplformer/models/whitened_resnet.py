"""The peer of the recipe `cifar10-best`: its stem, with residual convolutions in place of its coupled blocks."""

from typing import Any

from timm.layers import ClassifierHead, get_act_layer
from timm.models import build_model_with_cfg, register_model
from timm.models.resnet import BasicBlock, downsample_conv
from torch import Tensor, nn

from couplformer.models.embedding import WhitenedStem
from couplformer.models.layers import BackendNetwork

CONFIG = {"num_classes": 10, "input_size": (3, 32, 32), "crop_pct": 1.0, "classifier": "head.fc"}


class WhitenedResNet(BackendNetwork):
    def __init__(self, in_chans: int = 3, num_classes: int = 10, dim: int = 96) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.num_features = self.head_hidden_size = 2 * dim
        self.stem = WhitenedStem(in_chans, dim, 4)
        halving = downsample_conv(dim, 2 * dim, 1, stride=2)
        gelu: Any = get_act_layer("gelu")  # unlike PyTorch's, it takes the argument `inplace`
        self.blocks = nn.Sequential(
            BasicBlock(dim, dim, act_layer=gelu), BasicBlock(dim, 2 * dim, 2, halving, act_layer=gelu)
        )
        for block in self.blocks:
            block.zero_init_last()  # type: ignore[operator]
        self.head = ClassifierHead(2 * dim, num_classes)

    def get_classifier(self) -> nn.Module:
        return self.head.fc

    def forward_features(self, x: Tensor) -> Tensor:
        return self.blocks(self.stem(x.permute(0, 2, 3, 1), None).permute(0, 3, 1, 2))

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        return self.head(x, pre_logits=pre_logits)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))


default_cfgs = {"whitened_resnet": CONFIG}


@register_model
def whitened_resnet(pretrained: bool = False, **arguments: Any) -> nn.Module:
    return build_model_with_cfg(WhitenedResNet, "whitened_resnet", pretrained, **arguments)
