"""Tests of decoding multi-page and multi-frame files."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image

from visionkit.datasets import ImageDataset
from visionkit.errors import DataError, ImageError
from visionkit.images import Preprocessing, decoding, image_size, prepare, read_image

PLANES = np.random.default_rng(0).integers(0, 256, (6, 20, 24)).astype(np.uint8)
WRITER_OPTIONS = {"imagej": {"imagej": True}, "ome": {"ome": True}, "tifffile": {}}


def encode_tiff(values, axes=None, photometric="minisblack", **options):
    buffer = io.BytesIO()
    tifffile.imwrite(
        buffer, values, photometric=photometric, metadata={"axes": axes} if axes else {}, **options
    )
    return buffer.getvalue()


def encode_frames(image_format, *planes):
    first_frame, *other_frames = map(Image.fromarray, planes)
    first_frame.save(
        buffer := io.BytesIO(), image_format, save_all=True, append_images=other_frames, lossless=True
    )
    return buffer.getvalue()


@pytest.fixture(autouse=True)
def _reset_multi_frame_warning():
    decoding._multi_frame_warning_shown.clear()


@pytest.mark.parametrize("writer", WRITER_OPTIONS)
@pytest.mark.parametrize(("channel_count", "dtype"), [(2, "u2"), (3, "u1"), (4, "u1"), (5, "f4")])
def test_channel_pages_decode_as_channels(writer, channel_count, dtype, capsys):
    values = PLANES[:channel_count].astype(dtype)
    preprocessing = Preprocessing(16, channel_count, window=(0, 255))
    content = encode_tiff(values[None, None], "TZCYX", **WRITER_OPTIONS[writer])
    assert np.array_equal(prepare(content, preprocessing), prepare(np.dstack(values), preprocessing))
    assert (image_size(content), ImageDataset([content], [0]).store.channels) == ((24, 20), channel_count)
    assert not capsys.readouterr().err


def test_channel_colormap_is_ignored():
    colormap = np.zeros((3, 256), np.uint16)
    colormap[2] = np.arange(256) * 257
    content = encode_tiff(PLANES[:3], "CYX", None, imagej=True, colormap=colormap)
    assert np.array_equal(read_image(content), np.dstack(PLANES[:3]))


@pytest.mark.parametrize("writer", WRITER_OPTIONS)
@pytest.mark.parametrize(
    ("shape", "axes", "photometric", "plane_count"),
    [
        ((6, 20, 24), "ZYX", "minisblack", 6),
        ((6, 20, 24), "TYX", "minisblack", 6),
        ((3, 2, 20, 24), "ZCYX", "minisblack", 3),
        ((2, 20, 24, 3), "TYXS", "rgb", 2),
    ],
)
def test_z_stacks_and_time_series_are_rejected(writer, shape, axes, photometric, plane_count):
    content = encode_tiff(PLANES.reshape(shape), axes, photometric, **WRITER_OPTIONS[writer])
    with pytest.raises(ImageError, match=f"a stack of {plane_count} "):
        prepare(content, Preprocessing(8))


@pytest.mark.parametrize("options", [{}, {"imagej": True, "truncate": True}])
def test_stacks_without_axes_or_with_single_header_are_rejected(options):
    with pytest.raises(ImageError, match="a stack of 6 "):
        read_image(encode_tiff(PLANES, "ZYX" if options else None, **options))


@pytest.mark.parametrize("axes", ["CYX", "ZYX"])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_format_1_preprocessing_reads_first_page(axes, dtype):
    values = PLANES.astype(dtype)
    preprocessing = Preprocessing(16, window="format 1")
    assert np.array_equal(
        prepare(encode_tiff(values, axes, imagej=True), preprocessing),
        prepare(encode_tiff(values[0]), preprocessing),
    )
    # The server calls `image_size` before decoding.
    assert image_size(encode_tiff(values, axes, imagej=True)) == (24, 20)


def test_pixel_cache_separates_format_1_from_current_format():
    content = encode_tiff(PLANES[:3], "CYX", imagej=True)
    store = ImageDataset([content], [0]).store
    for preprocessing in (Preprocessing(16), Preprocessing(16, window="format 1")):
        assert np.array_equal(store.get_pixels(preprocessing)[0], prepare(content, preprocessing))


@pytest.mark.parametrize("axes", ["CYX", "ZYX"])
def test_pil_image_decodes_current_stack_page(axes):
    with Image.open(io.BytesIO(encode_tiff(PLANES[:3], axes, imagej=True))) as image:
        for index in range(2):
            image.seek(index)
            assert np.array_equal(read_image(image), np.dstack([PLANES[index]] * 3))


@pytest.mark.parametrize("writer", WRITER_OPTIONS)
@pytest.mark.parametrize("axes", ["CYX", "ZYX"])
def test_single_plane_with_stack_description_decodes_as_image(writer, axes):
    with tifffile.TiffFile(io.BytesIO(encode_tiff(PLANES, axes, **WRITER_OPTIONS[writer]))) as stack_file:
        description = stack_file.pages.first.description
    Image.fromarray(PLANES[1]).save(buffer := io.BytesIO(), "TIFF", description=description)
    assert np.array_equal(read_image(buffer.getvalue())[..., 0], PLANES[1])
    padded = encode_tiff(PLANES[1], description=description.encode(), tile=(128, 128))
    assert np.array_equal(read_image(padded)[..., 0], PLANES[1])


def test_tiff_with_missing_channel_is_rejected():
    content = encode_tiff(PLANES[:2], "CYX", ome=True).replace(b'SizeC="2"', b'SizeC="3"')
    with pytest.raises(ImageError, match="2 of its 3 channels"):
        read_image(content)


@pytest.mark.parametrize("image_format", ["TIFF", "GIF", "PNG", "WEBP"])
def test_multi_frame_file_decodes_first_frame_and_warns_once(image_format, tmp_path, capsys):
    read_image(encode_frames(image_format, PLANES[0]))
    assert not capsys.readouterr().err
    (path := tmp_path / f"clip.{image_format}").write_bytes(encode_frames(image_format, *PLANES))
    for _ in range(2):
        assert np.array_equal(read_image(path)[..., 0], PLANES[0])
    assert capsys.readouterr().err.count(f"{path} has multiple frames") == 1


def test_thumbnail_page_does_not_trigger_multi_frame_warning(capsys):
    read_image(encode_frames("TIFF", PLANES[0], PLANES[0, ::2, ::2]))
    assert not capsys.readouterr().err


def test_dataset_of_stacks_error_reports_cause():
    dataset = ImageDataset(
        [encode_tiff(PLANES + offset, "ZYX", imagej=True) for offset in range(4)], [0, 1, 0, 1]
    )
    with pytest.raises(DataError, match="a stack of 6 "):
        _ = dataset.splits
