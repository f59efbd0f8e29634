"""From a loader's batch of pixels to a model's input."""

import torch
from torch import Tensor

from couplformer.preprocessing import LUMA, Preprocessing


class Normalise:
    """Turns a batch's (B, H, W, bands) images into a model's float (B, channels, H, W), on their own device."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        width = preprocessing.size[1]
        self.channels = preprocessing.channels
        # Repeated along a row, so that the inner loop is long and not three channels.
        self.mean = torch.tensor(preprocessing.mean).repeat(width) * 255
        self.scale = 1 / (torch.tensor(preprocessing.std).repeat(width) * 255)
        if preprocessing.depth:
            mean, std = (torch.from_numpy(values).repeat(width) for values in preprocessing.levels)
            self.mean = mean
            self.scale = 1 / std

    def __call__(self, images: Tensor) -> Tensor:
        self.mean = self.mean.to(images.device)
        self.scale = self.scale.to(images.device)
        if self.channels == 1 and images.shape[3] == 3:
            images = LUMA[0] * images[..., 0] + LUMA[1] * images[..., 1] + LUMA[2] * images[..., 2]
        elif images.shape[3] < self.channels:
            images = images.expand(-1, -1, -1, self.channels)
        rows = images.flatten(2).to(torch.float32, copy=True)
        length = rows.shape[2]  # less than a whole row's under `train.image_scales`
        rows.sub_(self.mean[:length]).mul_(self.scale[:length])
        return rows.unflatten(2, (images.shape[2], -1)).permute(0, 3, 1, 2)
