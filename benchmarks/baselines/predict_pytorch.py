"""Predict with ResNet-18 in plain PyTorch. The arguments are WEIGHTS FILE..."""

import sys

import torch
import torchvision
from PIL import Image
from torchvision import transforms

from benchmarks.baselines.common import IMAGENET_MEAN_STD


def main() -> None:
    weights_path, *paths = sys.argv[1:]
    model = torchvision.models.resnet18()
    model.load_state_dict(torch.load(weights_path))
    model.eval()
    resize = transforms.Resize((224, 224))
    transform = transforms.Compose([resize, transforms.ToTensor(), transforms.Normalize(*IMAGENET_MEAN_STD)])
    with torch.inference_mode():
        for path in paths:
            probabilities = model(transform(Image.open(path).convert("RGB"))[None]).softmax(dim=1)[0]
            print(path, probabilities.argmax().item(), probabilities.max().item())


if __name__ == "__main__":
    main()
