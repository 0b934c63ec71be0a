"""Fine-tune ResNet-18 at 224 px with fastai, using its tutorials' settings or `--variant tuned`."""

import torch
import torchvision
from fastai.vision import all as fastai

from benchmarks.baselines import common


def main() -> None:
    options = common.parse_arguments()
    is_tuned = options.variant == "tuned"
    fastai.set_seed(options.seed)
    classes, splits = common.read_splits(options.data)
    label_by_path = dict(splits["train"] + splits["val"])
    test_targets = [target for _, target in splits["test"]]
    is_multilabel = isinstance(test_targets[0], list)
    if not classes:
        label_block = fastai.RegressionBlock
        # As in fastai's tutorials, a sigmoid limits the outputs to the range of the labels.
        learner_options = {"y_range": (min(label_by_path.values()), max(label_by_path.values()))}
    elif is_multilabel:
        label_block = fastai.MultiCategoryBlock(vocab=list(range(len(classes))))
        learner_options = {"metrics": fastai.accuracy_multi}
    else:
        label_block = fastai.CategoryBlock(list(range(len(classes))))
        learner_options = {"metrics": fastai.accuracy}
    loaders = fastai.DataBlock(
        blocks=(fastai.ImageBlock, label_block),
        get_y=lambda path: label_by_path[path],
        splitter=fastai.IndexSplitter(range(len(splits["train"]), len(label_by_path))),
        item_tfms=fastai.Resize(224, "squish" if is_tuned else "crop"),
        batch_tfms=fastai.aug_transforms(),
    ).dataloaders(list(label_by_path), bs=32 if is_tuned else 64, device=torch.device(options.device))
    metadata = fastai.model_meta[torchvision.models.resnet18]
    fastai.model_meta[common.load_resnet18] = {key: metadata[key] for key in ("cut", "split", "stats")}
    learner = fastai.vision_learner(loaders, common.load_resnet18, **learner_options)
    if options.device != "cpu":
        learner = learner.to_fp16()
    learner.fine_tune(options.epochs, 5e-3 if is_tuned else 2e-3)
    outputs, _ = learner.get_preds(dl=loaders.test_dl([path for path, _ in splits["test"]]))
    if not classes:
        common.print_predictions(test_targets, outputs.flatten().tolist())
    elif is_multilabel:
        label_matrix = [[i in target for i in range(len(classes))] for target in test_targets]
        common.print_predictions(label_matrix, outputs.tolist())
    else:
        common.print_predictions(test_targets, outputs.argmax(1).tolist())


if __name__ == "__main__":
    main()
