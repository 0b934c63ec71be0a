"""Train the recipe `busi_resnet` in plain PyTorch, or `fashion_convnet` with `--variant fashion`."""

import copy
from typing import Any

import torch
from torch import nn

from benchmarks.baselines import common, data_loaders


def build_simple_convnet(in_channels: int = 1, num_classes: int = 10) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(in_channels, 16, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2)),
        *(nn.Conv2d(16, 32, 3), nn.ReLU(), nn.AvgPool2d(2), nn.Flatten()),
        *(nn.Linear(1152, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, num_classes)),
    )


@torch.no_grad()
def predict_classes(model: nn.Module, loader: Any, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the true and the predicted class indices, each of shape (num_samples,)."""
    model.eval()
    labels, predictions = zip(*((y, model(x.to(device)).argmax(1).cpu()) for x, y in loader), strict=True)
    return torch.cat(labels), torch.cat(predictions)


def main() -> None:
    options = common.parse_arguments()
    torch.manual_seed(options.seed)
    optimizer: torch.optim.Optimizer
    if options.variant == "fashion":
        loaders = data_loaders.build_fashion_loaders(options.data)
        model = build_simple_convnet().to(options.device)
        optimizer = torch.optim.Adam(model.parameters(), 3e-4)
    else:
        num_classes, loaders = data_loaders.build_manifest_loaders(options.data)
        model = common.load_resnet18()
        model.fc = nn.Linear(512, num_classes)
        optimizer = torch.optim.SGD(model.to(options.device).parameters(), 1e-3, momentum=0.9)
    best_accuracy = -1.0
    best_weights = {}
    for _ in range(options.epochs):
        model.train()
        for images, labels in loaders["train"]:
            optimizer.zero_grad()
            logits = model(images.to(options.device))
            nn.functional.cross_entropy(logits, labels.to(options.device)).backward()
            optimizer.step()
        accuracy = float(torch.eq(*predict_classes(model, loaders["val"], options.device)).float().mean())
        if accuracy > best_accuracy:
            best_accuracy = accuracy
            best_weights = copy.deepcopy(model.state_dict())
    model.load_state_dict(best_weights)
    labels, predictions = predict_classes(model, loaders["test"], options.device)
    common.print_predictions(labels.tolist(), predictions.tolist())


if __name__ == "__main__":
    main()
