"""Argument parsing, manifest reading and ImageNet weights for the baseline scripts."""

import argparse
import csv
import json
from pathlib import Path
from typing import Any

IMAGENET_MEAN_STD = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("--variant", default="")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    return parser.parse_args()


def read_splits(manifest: Path) -> tuple[list[str], dict[str, list[tuple[Path, Any]]]]:
    """Return the class names and the (path, target) samples of each split.

    A target is a class index, a list of class indices if `manifest` has a `labels` column, or a number if
    it has a `value` column. There are then no classes.
    """
    with manifest.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    targets: list[Any]
    if "value" in rows[0]:
        classes = []
        targets = [float(row["value"]) for row in rows]
    elif "labels" in rows[0]:
        classes = sorted({name for row in rows for name in row["labels"].split("|")})
        targets = [[*map(classes.index, row["labels"].split("|"))] for row in rows]
    else:
        classes = sorted({row["label"] for row in rows})
        targets = [classes.index(row["label"]) for row in rows]
    return classes, {
        split: [
            (manifest.parent / row["path"], target)
            for row, target in zip(rows, targets, strict=True)
            if row["split"] == split
        ]
        for split in ("train", "val", "test")
    }


def load_resnet18(pretrained: bool = True) -> Any:
    """Load torchvision's ResNet-18 with its V1 weights, from the same Hub repository as visionkit."""
    import torchvision
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model = torchvision.models.resnet18()
    # visionkit pins the same revision, so cached weights need no network request.
    revision = "bbd144b3e5565108aad885f145491d11bc6ce807"
    weights_path = hf_hub_download("timm/resnet18.tv_in1k", "model.safetensors", revision=revision)
    model.load_state_dict(load_file(weights_path))
    return model


def print_predictions(labels: list[Any], predictions: list[Any]) -> None:
    print("\n" + json.dumps({"labels": labels, "predicted": predictions}))
