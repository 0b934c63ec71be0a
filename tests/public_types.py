"""Static types of the public API. `make lint` checks this file with mypy, and nothing executes it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, assert_type

from torch import nn
from torch.optim import Optimizer

import visionkit
from visionkit.augmentations import Augmentation
from visionkit.datasets import FormatReader, ImageDataset
from visionkit.deploy import Exporter, Predictor
from visionkit.engine import Callback
from visionkit.tasks import Task

assert_type(visionkit.build("dataset", "name"), ImageDataset)
assert_type(visionkit.build("model", "name"), nn.Module)
assert_type(visionkit.build("loss", "name"), nn.Module)
assert_type(visionkit.build("augmentation", "name"), Augmentation)
assert_type(visionkit.build("optimizer", "name"), Optimizer)
assert_type(visionkit.build("callback", "name"), Callback)
assert_type(visionkit.build("exporter", "name"), Exporter)
assert_type(visionkit.build("recipe", "name"), Path | Mapping[str, Any])
assert_type(visionkit.build("task", "name"), Task)
assert_type(visionkit.build("format", "name"), FormatReader)
assert_type(visionkit.build("candidate", "name"), Any)  # `registry` may not import from the `search` layer
assert_type(visionkit.load(visionkit.train("photos")), Predictor)
# mypy reports an unused `ignore` if the lazy imports make it accept a misspelt name.
visionkit.trian("photos")  # type: ignore[attr-defined]
