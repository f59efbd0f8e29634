"""Speed and memory of our models and timm's, side by side. It needs only torch and timm."""
