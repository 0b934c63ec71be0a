"""Compare the Engine with Lightning and a minimal training loop, for the same model, images and steps.

    python -m benchmarks.throughput DATA_DIRECTORY [--device cuda]

Runs on image files start with an empty cache, so the Engine's time includes the audit and image decoding.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms

from benchmarks.baselines import train_lightning
from benchmarks.baselines.data_loaders import WORKER_COUNT, ImageListDataset
from visionkit import Engine, build
from visionkit.datasets import ImageDataset

EPOCHS = 3


def time_call(call: Callable[[], object], device: str) -> float:
    start_time = time.perf_counter()
    call()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start_time


def time_file_training(
    model_name: str, paths: list[Path], image_size: int, batch_size: int, device: str
) -> tuple[float, float]:
    """Return the training seconds of the Engine and of Lightning."""
    labels = [int(path.name.startswith("dog")) for path in paths]
    model, baseline = (build("model", model_name, num_classes=2, image_size=image_size) for _ in range(2))
    dataset = ImageDataset(paths, labels).resplit(val=0.0, test=0.0, duplicates="exact")
    engine = Engine(model, batch_size=batch_size, device=device, progress=False)
    transform = transforms.Compose([transforms.Resize((image_size, image_size)), transforms.ToTensor()])
    samples = ImageListDataset(list(zip(paths, labels, strict=True)), transform)
    loader = DataLoader(samples, batch_size, shuffle=True, num_workers=WORKER_COUNT, persistent_workers=True)
    module = train_lightning.LightningClassifier(baseline.train(), use_scheduler=False)
    return (
        time_call(lambda: engine.train(dataset, EPOCHS), device),
        time_call(lambda: train_lightning.build_trainer(EPOCHS, device).fit(module, loader), device),
    )


def time_tensor_training(sample_count: int, device: str) -> tuple[float, float]:
    """Return the training seconds of the Engine and of a minimal loop."""
    inputs = torch.rand(sample_count, 1, 28, 28)
    labels = torch.randint(10, (sample_count,))
    model, baseline = (build("model", "simple_convnet", num_classes=10, in_channels=1) for _ in range(2))
    engine = Engine(model, batch_size=64, device=device, progress=False)
    optimizer = torch.optim.AdamW(baseline.to(device).parameters())

    def train_baseline() -> None:
        for _ in range(EPOCHS):
            for indices in torch.randperm(sample_count).split(64):
                optimizer.zero_grad()
                logits = baseline(inputs[indices].to(device))
                torch.nn.functional.cross_entropy(logits, labels[indices].to(device)).backward()
                optimizer.step()

    engine_seconds = time_call(lambda: engine.train((inputs, labels), EPOCHS), device)
    return engine_seconds, time_call(train_baseline, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="directory that contains cats_and_dogs_filtered")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    photos = sorted((options.data / "cats_and_dogs_filtered").glob("*/*/*.jpg"))
    with tempfile.TemporaryDirectory() as directory:
        os.environ["VISIONKIT_CACHE"] = directory
        thumbnails = []
        for photo in photos:
            pixels = np.asarray(Image.open(photo).convert("RGB").resize((28, 28), reducing_gap=1))
            for rotation in range(4):
                thumbnails.append(Path(directory, f"{photo.stem}-{rotation}.png"))
                Image.fromarray(np.rot90(pixels, rotation)).save(thumbnails[-1])
        time_tensor_training(256, options.device)  # Warm-up: the first steps load modules and kernels.
        rows = {
            "ResNet-18, 250 JPEG photos | Lightning": time_file_training(
                "resnet18", photos[::12], 224, 32, options.device
            ),
            "simple_convnet, 3,000 JPEG photos | Lightning": time_file_training(
                "simple_convnet", photos, 28, 64, options.device
            ),
            "simple_convnet, 12,000 PNGs of 28 px | Lightning": time_file_training(
                "simple_convnet", thumbnails, 28, 64, options.device
            ),
            "simple_convnet, 20,000 tensors | minimal loop": time_tensor_training(20_000, options.device),
        }
    print("| Model and data | Baseline | Engine, s | Baseline, s | Speed-up |\n|---|---|---|---|---|")
    for name, (seconds, baseline_seconds) in rows.items():
        print(f"| {name} | {seconds:.1f} | {baseline_seconds:.1f} | {baseline_seconds / seconds:.1f}x |")


if __name__ == "__main__":
    main()
