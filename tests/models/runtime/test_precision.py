import pytest
import torch

import visionkit
from tests.engine.helpers import make_engine, make_images, make_network
from visionkit.engine import Checkpoint
from visionkit.models.runtime.precision import disable_tf32


@pytest.fixture(autouse=True)
def restore_precisions():
    yield
    torch.set_float32_matmul_precision("highest")


def get_precisions():
    return torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision


def test_evaluation_and_prediction_disable_tf32(tmp_path):
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    model = make_network()
    engine = make_engine(model, Checkpoint(tmp_path))
    engine.train(make_images(), 1)
    recorded_precisions = []
    model.register_forward_hook(lambda *_: recorded_precisions.append(get_precisions()))
    for predict in (engine.predict, visionkit.load(tmp_path, model=model).predict):
        recorded_precisions.clear()
        predict(make_images()[0])
        assert recorded_precisions[-1] == ("ieee", "ieee")
    assert get_precisions() == ("tf32", "tf32")


def test_overlapping_contexts_restore_precision_once():
    expected = get_precisions()
    first_context = disable_tf32()
    first_context.__enter__()
    with pytest.raises(KeyError), disable_tf32():  # noqa: PT012
        first_context.__exit__(None, None, None)
        assert get_precisions() == ("ieee", "ieee")
        raise KeyError
    assert get_precisions() == expected


@pytest.mark.parametrize("matmul_precision", ["highest", "high"])
def test_legacy_flags_are_readable_without_tf32(matmul_precision):
    torch.set_float32_matmul_precision(matmul_precision)
    with disable_tf32():
        assert not torch.backends.cuda.matmul.allow_tf32
        with torch.backends.cudnn.flags(enabled=False):
            pass
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32
    assert torch.get_float32_matmul_precision() == matmul_precision
