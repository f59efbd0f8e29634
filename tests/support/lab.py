"""A researcher's package, with one piece of each kind. Each draws from another of the global generators."""

FILES = {
    "lab/__init__.py": "",
    "lab/sizes.py": "GAIN = 1.0\n",
    "lab/unrelated.py": "",
    "lab/attention.py": """
from couplformer.models.attention import CoupledAttention

class Scaled(CoupledAttention):
    def __init__(self, dim, heads, dropout, gain=1.0):
        super().__init__(dim, heads, dropout)
        self.gain = gain

    def forward(self, x, mask):
        import lab.sizes
        return super().forward(x, mask) * self.gain * lab.sizes.GAIN
""",
    "lab/net.py": """
import random
import torch
from torch import nn
from .sizes import GAIN

class Net(nn.Module):
    def __init__(self, num_classes, width=4):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3)
        self.sometimes = nn.Linear(width, width)
        self.head = nn.Linear(width, num_classes)

    def forward(self, x):
        x = self.stem(x).mean((2, 3))
        if self.training and random.random() < 0.5:
            x = x + self.sometimes(x)
        return GAIN * self.head(x)
""",
    "losses.py": """
import numpy as np

def noisy(outputs, targets, noise=0.0):
    return -(targets * outputs.log_softmax(-1)).sum(-1) * (1 + noise * np.random.rand())
""",
    "changes.py": """
import random
import torch

class Turn:
    def __init__(self, degrees):
        self.degrees = degrees

    def __call__(self, image):
        return image.rotate(self.degrees * random.random() * float(torch.rand(())))
""",
    "steps.py": """
import torch

class Signs(torch.optim.Optimizer):
    def __init__(self, groups, lr, power=0.5):
        super().__init__(groups, {"lr": lr, "power": power, "count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for weight in group["params"]:
                if weight.grad is not None:
                    count = self.state[weight]["count"] = self.state[weight].get("count", 0) + 1
                    weight -= group["lr"] * weight.grad.sign() / (count + group["count"]) ** group["power"]
""",
}
EVERYTHING = [
    "model.name={class: lab.net:Net, width: 6}",
    "train.loss=losses:noisy",
    "train.loss.noise=0.5",
    "augment.custom={class: changes:Turn, degrees: 30}",
    "train.optimizer={class: steps:Signs, power: 0.25}",
]


def write_lab(folder):
    for path, source in FILES.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(source)
    return folder
