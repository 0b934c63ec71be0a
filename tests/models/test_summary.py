import pytest
from torch import nn

from visionkit import build
from visionkit.errors import OptionError
from visionkit.images import Preprocessing
from visionkit.models import summarize


def test_summary_reports_layers_and_parameter_counts():
    model = build("model", "simple_convnet", num_classes=10, in_channels=1, freeze=1)
    summary = summarize(model, model.preprocessing)
    assert [(row.type, row.output_shape, row.parameters) for row in summary.rows if row.parameters][1:3] == [
        ("Conv2d", (32, 12, 12), 4_640),
        ("Linear", (256,), 295_168),
    ]
    assert (summary.parameters, summary.trainable, summary.receptive_field) == (334_154, 333_994, 10)
    assert "32 x 6 x 6" in str(summary)
    assert "334,154 (333,994 trainable)" in str(summary)
    assert model.head.training


@pytest.mark.parametrize(("name", "expected_receptive_field"), [("vgg16", 212), ("resnet18_custom", None)])
def test_receptive_field_requires_sequential_model(make_small_model, name, expected_receptive_field):
    model, _ = make_small_model(name)
    assert summarize(model, model.preprocessing).receptive_field == expected_receptive_field


def test_summarize_accepts_any_module_and_rejects_incompatible_input():
    model = nn.Sequential(nn.Conv2d(3, 2, 5, padding="same"), nn.Flatten(), nn.Linear(128, 2))
    assert summarize(model, Preprocessing(size=8)).receptive_field == 5
    with pytest.raises(OptionError, match=r"\(3, 9, 9\)"):
        summarize(model, Preprocessing(size=9))
