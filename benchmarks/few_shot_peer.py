"""What `few-shot` is compared with: timm and scikit-learn. python benchmarks/few_shot_peer.py PHOTOS OUT.npz"""

import sys

import numpy as np
import timm
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from torchvision.datasets import ImageFolder

model = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, num_classes=0, img_size=224).eval()
config = timm.data.resolve_data_config({"input_size": (3, 224, 224)}, model=model)
images = ImageFolder(sys.argv[1], timm.data.create_transform(**config))
with torch.inference_mode():
    features = torch.cat([model(batch) for batch, _ in torch.utils.data.DataLoader(images, batch_size=8)]).numpy()
head = LogisticRegression(max_iter=1000).fit(features, images.targets)
print("Cross-validated accuracy:", cross_val_score(head, features, images.targets).mean())
np.savez(sys.argv[2], weight=head.coef_, bias=head.intercept_)
