import functools
import sys

import pytest
from torch import nn

from visionkit import build, names, register
from visionkit.errors import DuplicateNameError, OptionError, UnknownNameError
from visionkit.images import Preprocessing


def test_register_returns_factory_and_build_attaches_spec():
    def create_margin_loss(size: float = 1.0):
        return nn.MultiMarginLoss(margin=size)

    assert register("loss", "margin")(create_margin_loss) is create_margin_loss
    loss = build("losses", "margin", size=2.0)
    assert (loss.margin, loss.spec.name, loss.spec.options) == (2.0, "margin", {"size": 2.0})
    assert loss.spec.provider is None
    assert "margin" in names("loss")


def test_unknown_name_or_kind_error_suggests_close_match():
    with pytest.raises(UnknownNameError, match=r"Unknown loss 'focl'.*Did you mean 'focal'"):
        build("loss", "focl")
    with pytest.raises(UnknownNameError, match="Did you mean 'model'"):
        names("modle")


def test_unknown_option_error_lists_valid_options():
    with pytest.raises(OptionError, match=r"no option 'gama'.*Did you mean 'gamma'.*accepts: gamma, alpha"):
        build("loss", "focal", gama=1)


def test_build_rejects_missing_required_option():
    with pytest.raises(OptionError, match="requires a value for: num_classes"):
        build("model", "compact_convnet")


def test_build_accepts_options_named_kind_and_name():
    register("exporter", "echo")(lambda **options: options)
    assert build("exporter", "echo", kind="a", name="b") == {"kind": "a", "name": "b"}


@pytest.mark.parametrize("name", ["untrusted", "untrusted.make", "untrusted:make", "untrusted/make"])
def test_build_does_not_import_name_as_module(site_packages, name):
    (site_packages / "untrusted.py").write_text("def make(): ...")
    with pytest.raises(UnknownNameError):
        build("loss", name)
    assert "untrusted" not in sys.modules


def test_register_rejects_duplicate_name_and_keeps_first_factory():
    @register("loss", "custom")
    def create_first():
        return nn.L1Loss()

    def create_second(): ...

    with pytest.raises(DuplicateNameError, match=r"register .*create_second: .*registered by .*create_first"):
        register("loss", "custom")(create_second)
    assert isinstance(build("loss", "custom"), nn.L1Loss)


@pytest.mark.parametrize("name", ["resnet18", "timm/", "timm/resnet18"])
def test_register_rejects_built_in_name(name):
    with pytest.raises(DuplicateNameError, match="already registered by visionkit"):
        register("model", name)(nn.Linear)


@pytest.mark.parametrize("factory", ["get_value", "partial(get_value)", "Factory()"])
def test_rerun_notebook_cell_replaces_registration(factory):
    namespace = {"__name__": "__main__", "register": register, "partial": functools.partial}
    for expected in (1, 2):
        cell = (
            f"def get_value(): return {expected}\n"
            "class Factory:\n    def __call__(self): return get_value()\n"
        )
        exec(f"{cell}register('exporter', 'cell')({factory})", namespace)
        assert build("exporter", "cell") == expected


def test_model_preprocessing_defaults_to_imagenet():
    @register("model", "default")
    def create_default_model(num_classes, in_channels=3):
        model = nn.Identity()
        model.preprocessing = nn.Identity()  # a submodule with the same name, not a `Preprocessing`
        return model

    @register("model", "sized")
    def create_sized_model(num_classes, in_channels=1, image_size=28):
        return nn.Identity()

    @register("model", "explicit")
    def create_model_with_preprocessing(num_classes, in_channels=3):
        model = nn.Identity()
        model.preprocessing = Preprocessing(size=40, mean=(0.5,), std=(0.5,))
        return model

    def get_preprocessing(name, **options):
        return build("model", name, num_classes=2, **options).spec.preprocessing

    assert get_preprocessing("default") == Preprocessing(size=224)
    assert get_preprocessing("default", in_channels=1) == Preprocessing(size=224, channels=1)
    assert get_preprocessing("sized") == Preprocessing(size=28, channels=1)
    assert get_preprocessing("sized", image_size=64).size == 64
    assert get_preprocessing("explicit").mean == (0.5,)
