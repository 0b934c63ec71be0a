"""Fine-tune ResNet-18 with Lightning, AdamW and a one-cycle schedule."""

from typing import Any

import lightning
import torch
from torch import nn

from benchmarks.baselines import common, data_loaders, train_pytorch


class LightningClassifier(lightning.LightningModule):
    def __init__(self, model: nn.Module, *, use_scheduler: bool = True) -> None:
        super().__init__()
        self.model = model
        self.use_scheduler = use_scheduler

    def training_step(self, batch: Any) -> torch.Tensor:
        return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def validation_step(self, batch: Any) -> None:
        self.log("val_accuracy", (self.model(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), 3e-4)
        if not self.use_scheduler:
            return optimizer
        scheduler = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 5e-4, int(self.trainer.estimated_stepping_batches)
        )
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def build_trainer(epochs: int, device: str) -> lightning.Trainer:
    return lightning.Trainer(
        max_epochs=epochs,
        accelerator=device,
        devices=1,
        precision="32-true" if device == "cpu" else "16-mixed",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
    )


def main() -> None:
    options = common.parse_arguments()
    lightning.seed_everything(options.seed)
    num_classes, loaders = data_loaders.build_manifest_loaders(options.data)
    model = common.load_resnet18()
    model.fc = nn.Linear(512, num_classes)
    trainer = build_trainer(options.epochs, options.device)
    trainer.fit(LightningClassifier(model), loaders["train"], loaders["val"])
    model.to(options.device)
    labels, predictions = train_pytorch.predict_classes(model, loaders["test"], options.device)
    common.print_predictions(labels.tolist(), predictions.tolist())


if __name__ == "__main__":
    main()
