"""anomalib's PatchCore on a manifest with the columns path, label and split. It prints a JSON line.

    python -m benchmarks.baselines.patchcore MANIFEST NORMAL_CLASS

The network, layers and scoring are anomalib's defaults, and the input has the paper's 224 px. The default
coreset, 10% of all patches, takes hours on a CPU, so this one is 1% and is selected from a random 5%.
"""

import csv
import json
import sys
import time
from pathlib import Path

import torch
from anomalib.models.image.patchcore.torch_model import PatchcoreModel
from PIL import Image
from sklearn.metrics import roc_auc_score
from torchvision.transforms import v2

BATCH_SIZE = 4
SAMPLE_FRACTION = 0.05
CORESET_FRACTION = 0.01
TRANSFORM = v2.Compose([
    v2.Resize((224, 224)),
    v2.ToImage(),
    v2.ToDtype(torch.float32, scale=True),
    v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
])  # fmt: skip


@torch.no_grad()
def main() -> None:
    manifest, normal_class = Path(sys.argv[1]), sys.argv[2]
    with manifest.open(newline="") as file:
        rows = list(csv.DictReader(file))
    train_rows = [row for row in rows if row["split"] != "test" and row["label"] == normal_class]
    test_rows = [row for row in rows if row["split"] == "test"]

    def load_batches(rows: list[dict[str, str]]):
        for start in range(0, len(rows), BATCH_SIZE):
            paths = [manifest.parent / row["path"] for row in rows[start : start + BATCH_SIZE]]
            images = torch.stack([TRANSFORM(Image.open(path).convert("RGB")) for path in paths])
            yield images.contiguous(memory_format=torch.channels_last)

    torch.manual_seed(0)
    start_time = time.process_time()
    model = PatchcoreModel(["layer2", "layer3"]).to(memory_format=torch.channels_last).train()
    model.feature_extractor.eval()
    for images in load_batches(train_rows):
        patches = model(images)
        model.embedding_store[-1] = patches[torch.rand(len(patches)) < SAMPLE_FRACTION]
    model.subsample_embedding(CORESET_FRACTION / SAMPLE_FRACTION)
    model.eval()
    scores = torch.cat([model(images).pred_score for images in load_batches(test_rows)])
    roc_auc = roc_auc_score([row["label"] != normal_class for row in test_rows], scores)
    print(json.dumps({"roc_auc": roc_auc, "cpu_seconds": time.process_time() - start_time}))


if __name__ == "__main__":
    main()
