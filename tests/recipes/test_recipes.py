import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import visionkit
from visionkit.errors import OptionError, UnknownNameError, VisionkitError
from visionkit.recipes import components, loader, overrides
from visionkit.recipes.schema import Recipe, StageConfig

MIN_IMAGE_SIZES = {"cats_dogs_scratch": 96, "best": 28}


@pytest.fixture(scope="module")
def small_dataset(make_photos, tmp_path_factory):
    return make_photos(tmp_path_factory.mktemp("small_dataset"), count_per_class=7, size=72)


@pytest.mark.parametrize("name", visionkit.names("recipe"))
def test_built_in_recipe_runs_end_to_end(name, small_dataset, tmp_path):
    run = visionkit.train(
        small_dataset, tmp_path / "run", recipe=name, epochs=2, image_size=MIN_IMAGE_SIZES.get(name, 32)
    )
    assert len(run.history) == 2
    assert run.metrics["test"]["n"] == 2
    assert visionkit.load(run).predict(small_dataset / "red" / "0.png")[0].label in ("red", "green")
    components.validate_recipe(loader.read_recipe(run.folder / "recipe.toml"))


@pytest.mark.parametrize(
    ("name", "class_count", "expected"),
    [
        ("fashion_convnet", 10, 334_154),
        ("fashion_resnet", 10, 11_178_378),
        ("cats_dogs_scratch", 2, 1_917_698),
    ],
)
def test_recipe_model_has_published_parameter_count(name, class_count, expected):
    model, _ = components.build_model(loader.read_recipe(name), class_count)
    assert sum(parameter.numel() for parameter in model.parameters()) == expected


def test_weight_decay_applies_only_to_hidden_layer_weight():
    recipe = loader.read_recipe("cats_dogs_scratch")
    decay_group, no_decay_group = components.build_optimizer(
        recipe.optimizer, components.build_model(recipe, 2)[0]
    ).param_groups
    assert [tuple(parameter.shape) for parameter in decay_group["params"]] == [(512, 3200)]
    assert (decay_group["weight_decay"], no_decay_group["weight_decay"]) == (2e-3, 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epoch": 3}, r"Unknown recipe key epoch\. Did you mean 'epochs'"),
        ({"lr": 0.1}, r"optimizer\.lr"),
        ({"epochs": 0}, "epochs: Input should be greater"),
        ({"epochs": "many"}, "epochs: .*'many'"),
        ({"split.vall": 0.1}, r"split\.vall.*'val'"),
        ({"loss.gama": 1}, "loss: .*no option 'gama'"),
        ({"loss": "focal", "loss.gamma": "high"}, "loss: invalid `gamma`.*got 'high'"),
        ({"loss": "focal", "loss.gamma": -1}, "loss: `gamma` must be"),
        ({"optimizer.lr": -1.0}, "optimizer: .*learning rate"),
        ({"model.num_classes": 4}, "model: `num_classes` is set by the run"),
        ({"callbacks": [{"name": "early_stoping"}]}, r"callbacks\.0: .*'early_stopping'"),
        ({"callbacks": [{"patience": 3}]}, r"callbacks\.0: `name` is required"),
        ({"augmentations.3.p": 1}, "augmentations"),
        ({"operating_point.positive": "red"}, "operating_point: set exactly one of `sensitivity`"),
        ({"stages": [{"name": "a"}, {"name": "b"}]}, "every stage except the last requires `epochs`"),
    ],
)
def test_invalid_setting_reports_key_and_creates_no_output(settings, message, photos, tmp_path):
    with pytest.raises(VisionkitError, match=message):
        visionkit.train(photos, tmp_path / "run", recipe="fashion_convnet", settings=settings)
    assert not (tmp_path / "run").exists()


def test_recipe_is_validated_before_dataset_is_opened(tmp_path):
    with pytest.raises(UnknownNameError, match="resnet18"):
        visionkit.train(tmp_path / "absent", tmp_path / "run", model="resnet81")


def test_recipe_loader_accepts_bom_and_crlf(tmp_path):
    text = loader.read_recipe_text("busi_vgg")
    (tmp_path / "r.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert loader.read_recipe_dict(tmp_path / "r.toml") == tomllib.loads(text)


@pytest.mark.parametrize(
    ("content", "message"),
    [("epochs = 3".encode("utf-16"), "not valid UTF-8"), ("\n[model]\nname = “x”".encode(), "line 3")],
)
def test_recipe_loader_reports_encoding_and_syntax_errors(content, message, tmp_path):
    (tmp_path / "r.toml").write_bytes(content)
    with pytest.raises(OptionError, match=message):
        loader.read_recipe_dict(tmp_path / "r.toml")


def test_overrides_index_lists_by_name_and_preserve_crop_ratio():
    settings = dict(
        map(overrides.parse_setting, ["augmentations.sometimes.classes=['a']", "preprocessing.size=112"])
    )
    recipe_dict = overrides.apply_overrides(loader.read_recipe_dict("busi_resnet"), settings)
    assert recipe_dict["augmentations"][0]["classes"] == ["a"]
    assert recipe_dict["preprocessing"] == {"size": 112, "crop_from": 128}


def test_loss_override_drops_and_logs_previous_options(capsys):
    recipe_dict = overrides.apply_overrides(loader.read_recipe_dict("busi_vgg"), {"loss": "cross_entropy"})
    assert recipe_dict["loss"] == {"name": "cross_entropy"}
    assert "gamma" in capsys.readouterr().err


@given(st.integers(1, 40), st.lists(st.integers(1, 9), max_size=3))
def test_stage_epochs_sum_to_total(total_epochs, stage_epochs):
    stages = [
        *(StageConfig(name=str(index), epochs=epochs) for index, epochs in enumerate(stage_epochs)),
        StageConfig(name="last"),
    ]
    schedule = Recipe(epochs=total_epochs, stages=stages).allocate_epochs()
    assert sum(epochs for _, epochs in schedule) == total_epochs
    assert len(schedule) == min(total_epochs, len(stages))


def test_overrides_take_precedence_over_stage_options():
    stage = {
        "name": "only",
        "loss": {"name": "focal"},
        "batch_size": 4,
        "optimizer": {"name": "sgd", "lr": 0.1},
    }
    settings = {"loss": "class_weighted", "batch_size": 9, "optimizer.lr": 0.5}
    assert overrides.apply_overrides({"stages": [stage]}, settings)["stages"] == [
        {"name": "only", "optimizer": {"name": "sgd", "lr": 0.5}}
    ]


def test_auto_selected_model_options_are_validated(photos, tmp_path):
    with pytest.raises(OptionError, match=r"invalid `freeze`.*got 'all'"):
        visionkit.train(photos, tmp_path / "run", settings={"model.freeze": "all"})


def test_settings_accept_leading_decimal_point_and_numeric_class_name():
    assert overrides.parse_setting("model.dropout=.2") == ("model.dropout", 0.2)
    assert (
        loader.read_recipe({"operating_point": {"positive": 1, "sensitivity": 0.9}}).operating_point.positive
        == "1"
    )
