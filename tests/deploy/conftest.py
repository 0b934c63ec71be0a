import pytest

import visionkit


@pytest.fixture(scope="session")
def onnx_export(trained_run, tmp_path_factory):
    """Return the fp32 export of `trained_run`."""
    return visionkit.export(trained_run, tmp_path_factory.mktemp("exports") / "photos.onnx")
