import dataclasses

import pytest
import torch

import visionkit
from visionkit.datasets import open_data
from visionkit.errors import OptionError
from visionkit.pipeline.leaderboard import measure_size_mb
from visionkit.recipes.loader import read_recipe
from visionkit.search import export_limits
from visionkit.search.cost import CostModel
from visionkit.search.export_measurement import ExportMeasurement
from visionkit.search.recipe_builder import RecipeBuilder
from visionkit.utils.quantities import parse_export_limits


class FakeNetwork:
    """An export that takes 8 ms at 224 px in every precision."""

    def __init__(self, dataset, recipe, model, preprocessing):
        latency_ms = 8 * (preprocessing.size / 224) ** 2
        self.fp32_measurement = ExportMeasurement(
            recipe, preprocessing, "fp32", measure_size_mb(model), latency_ms
        )

    def measure_precision(self, precision):
        size_mb = self.fp32_measurement.size_mb / {"fp16": 2, "int8": 4}[precision]
        return dataclasses.replace(self.fp32_measurement, precision=precision, size_mb=size_mb)


@pytest.fixture
def select_export(search_photos, monkeypatch):
    monkeypatch.setattr(export_limits, "ExportedNetwork", FakeNetwork)
    monkeypatch.setattr(export_limits, "measure_cpu_milliseconds", lambda _: 0.0)
    sizes_by_model = {"mobilenet_covariance": (224, 160), "mobilenet_shallow": (64,)}
    monkeypatch.setattr(export_limits, "_SIZES_BY_MODEL", sizes_by_model)

    def select(**limits):
        settings = {"plan": "small", "model": {"pretrained": False}, "split": {"duplicates": "exact"}}
        recipe = read_recipe(settings | {"export": limits})
        dataset = open_data(search_photos).resplit(duplicates="exact")
        builder = RecipeBuilder(recipe, dataset, CostModel(torch.device("cpu")))
        recipe = export_limits.apply_export_limits(builder, export_limits.SMALL_MODELS).user_recipe
        return recipe.model.name, recipe.preprocessing.size, recipe.export.precision

    return select


def test_limits_select_model_input_size_and_precision(select_export):
    assert select_export(max_size=10.0, max_latency=5.0) == ("mobilenet_covariance", 160, "fp16")


def test_unreachable_limit_names_closest_export(select_export):
    with pytest.raises(OptionError, match=r"1MB\. The closest is mobilenet_shallow at 64 px in int8"):
        select_export(max_size=0.1)


def test_export_uses_selected_precision_and_meets_size_limit(photos, tmp_path):
    options = {"model": "compact_convnet", "epochs": 1, "batch_size": 8, "report": False}
    run = visionkit.train(photos, tmp_path / "run", max_size="400kB", settings={"model.width": 8}, **options)
    export = visionkit.export(run, tmp_path / "model.onnx")
    assert export.precision == "fp16"
    assert export.size <= 400_000
    assert "The limits on the export select compact_convnet at 32 px in fp16" in run.metrics["decisions"][0]


def test_limits_parse_units():
    assert parse_export_limits("500 kB", "0.01s") == {"export.max_size": 0.5, "export.max_latency": 10}
    assert parse_export_limits(10, None) == {"export.max_size": 10}
    with pytest.raises(OptionError, match="`max_latency` must be a positive number of milliseconds"):
        parse_export_limits(None, "10MB")
