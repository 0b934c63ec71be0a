"""Pretrained backbones from timm and torchvision, and their weights."""
