"""Tests for multi-frame files and file objects as inputs of `predict`."""

import io
import tempfile

import numpy as np
import pytest
from PIL import Image

import visionkit
from visionkit.errors import DataError


@pytest.fixture(scope="module")
def model(trained_run):
    return visionkit.load(trained_run.folder)


def encode_frames(image_format, sizes):
    frames = [Image.new("RGB", size, (200, 60 * index, 0)) for index, size in enumerate(sizes)]
    frames[0].save(buffer := io.BytesIO(), image_format, save_all=True, append_images=frames[1:])
    return buffer.getvalue()


@pytest.mark.parametrize("image_format", ["TIFF", "GIF", "PNG", "WEBP", "AVIF", "MPO"])
@pytest.mark.parametrize("frame_count", [1, 3])
def test_multi_frame_review_reason_requires_multiple_frames(model, tmp_path, image_format, frame_count):
    content = encode_frames(image_format, [(32, 32)] * frame_count)
    (path := tmp_path / "image").write_bytes(content)
    sources = [path, content, io.BytesIO(content), Image.open(io.BytesIO(content))]
    if image_format != "MPO":
        sources.append(Image.open(io.BytesIO(content)))
        sources[-1].load()
    for prediction in model.predict(sources):
        assert ("multi_frame" in prediction.review_reasons) == (frame_count > 1)
        assert prediction.needs_review == bool(prediction.review_reasons)


@pytest.mark.parametrize(
    ("image_format", "sizes", "expected"),
    [
        ("TIFF", [(32, 32), (40, 24)], True),
        ("TIFF", [(32, 32), (16, 16), (8, 8), (32, 32)], True),
        ("TIFF", [(32, 32), (16, 16), (8, 8)], False),
        ("MPO", [(32, 32), (16, 16)], False),
    ],
)
def test_frame_count_includes_pages_and_excludes_thumbnails(model, image_format, sizes, expected):
    [prediction] = model.predict(encode_frames(image_format, sizes))
    assert ("multi_frame" in prediction.review_reasons) == expected


def test_file_object_and_path_produce_equal_outputs(model, photos):
    path = photos / "red/0.png"
    expected = model.predict(path)[0].probabilities
    engine = visionkit.Engine(model.module.model, preprocessing=model.preprocessing)
    with path.open("rb") as file, tempfile.NamedTemporaryFile() as written_file:
        written_file.write(path.read_bytes())
        for source in (file, written_file, io.BytesIO(path.read_bytes())):
            assert (
                model.predict(source)[0].probabilities == model.predict([source])[0].probabilities == expected
            )
            np.testing.assert_array_equal(model.embed(source), model.embed(path))
            np.testing.assert_array_equal(model.explain(source)[1], model.explain(path)[1])
            np.testing.assert_array_equal(engine.predict(source), engine.predict(path))
            np.testing.assert_array_equal(engine.predict([source]), engine.predict(path))


def test_predict_rejects_text_mode_and_closed_files(model, photos):
    with (photos / "red/0.png").open(encoding="utf-8") as file, pytest.raises(DataError, match="text mode"):
        model.predict([file])
    (buffer := io.BytesIO()).close()
    with pytest.raises(DataError, match="open for reading"):
        model.predict(buffer)
