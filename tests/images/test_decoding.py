import io
import struct
import subprocess
import sys
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps

from visionkit.errors import ImageError
from visionkit.images import Preprocessing, find_images, image_size, prepare, read_image

ROWS, COLUMNS = np.mgrid[:48, :64]
RGB_IMAGE = np.dstack([COLUMNS * 255 // 63, ROWS * 255 // 47, 255 - 2 * (ROWS + COLUMNS)]).astype(np.uint8)
GRAYSCALE_IMAGE = RGB_IMAGE[..., :1].repeat(3, axis=2)


def encode_image(image, image_format, **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, image_format, **options)
    return buffer.getvalue()


def compute_mean_error(first, second):
    """Return the mean absolute difference between two integer arrays of the same shape."""
    assert first.shape == second.shape
    return np.abs(first.astype(int) - second).mean()


@pytest.mark.parametrize(
    "image_format", ["JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000"]
)
def test_format_is_detected_from_content_and_truncation_raises(tmp_path, image_format):
    path = tmp_path / "a.jpg"
    content = encode_image(RGB_IMAGE, image_format)
    path.write_bytes(content)
    assert compute_mean_error(read_image(path), RGB_IMAGE) < 6
    assert image_size(path) == (64, 48)
    path.write_bytes(content[: len(content) * 3 // 4])
    with pytest.raises(ImageError, match=r"a\.jpg"):
        read_image(path)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "not an image"),
        (encode_image(RGB_IMAGE, "EPS"), "not an image"),
        (Image.open(io.BytesIO(encode_image(RGB_IMAGE, "EPS"))), "EPS is not supported"),
        ("missing.png", "no such file"),
        (".", "not a file"),
        (np.zeros((3, 32, 32)), "last axis"),
        (np.zeros(5), "height, width"),
        (np.zeros((0, 5)), "height, width"),
        (7, "got int"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_error_reports_cause(source, reason):
    with pytest.raises(ImageError, match=reason):
        read_image(source)


@given(
    st.sampled_from(["JPEG", "PNG", "GIF", "BMP"]), st.integers(30, 400), st.binary(min_size=1, max_size=4)
)
def test_corrupt_file_decodes_or_raises_image_error(image_format, offset, noise):
    content = bytearray(encode_image(RGB_IMAGE, image_format))
    content[offset : offset + len(noise)] = noise
    try:
        dtype = read_image(bytes(content)).dtype
    except ImageError:
        dtype = None
    assert dtype in (np.uint8, None)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_exif_orientation_is_applied(tmp_path, image_format, orientation, mode):
    image = Image.fromarray(RGB_IMAGE).convert(mode)
    image.getexif()[274] = orientation
    path = tmp_path / "oriented"
    path.write_bytes(encode_image(image, image_format, exif=image.getexif()))
    upright = np.array(ImageOps.exif_transpose(image).convert("RGB"))
    with Image.open(path) as opened:
        for source in (path, path.read_bytes(), opened):
            assert image_size(source) == upright.shape[1::-1]
            assert compute_mean_error(read_image(source), upright) < 4


@pytest.mark.parametrize("image", [RGB_IMAGE, RGB_IMAGE[..., 0]], ids=["rgb", "grayscale"])
@pytest.mark.parametrize(
    ("suffix", "factor", "dtype"),
    [
        (".png", 257, np.uint16),
        (".png", 16, np.uint16),
        (".pnm", 16, np.uint16),
        (".tif", 257, np.uint16),
        (".tif", 16, np.uint16),
        (".tif", 1 / 255, np.float32),
        (".tif", 1 / 255, np.float64),
        (".tif", 1e-5, np.float32),
    ],
)
def test_high_bit_depth_file_preserves_contrast(image, suffix, factor, dtype):
    values = (np.atleast_3d(image)[..., ::-1].astype(float) * factor).astype(dtype)
    options = [cv2.IMWRITE_TIFF_COMPRESSION, 1] if suffix == ".tif" else []
    content = cv2.imencode(suffix, values, options)[1].tobytes()
    assert compute_mean_error(read_image(content), read_image(image)) < 1
    with pytest.raises(ImageError):
        read_image(content[: len(content) // 2])


def test_lazy_pil_image_preserves_12_bit_color():
    content = cv2.imencode(".png", RGB_IMAGE[..., ::-1].astype(np.uint16) * 16)[1].tobytes()
    assert compute_mean_error(read_image(Image.open(io.BytesIO(content))), RGB_IMAGE) < 1


def test_high_bit_depth_tiff_with_missing_strips_is_rejected():
    content = cv2.imencode(".tif", RGB_IMAGE.astype(np.uint16))[1].tobytes()
    interleaved, separate = (struct.pack("<HHII", 284, 3, 1, value) for value in (1, 2))
    with pytest.raises(ImageError, match="strips or tiles are missing"):
        read_image(content.replace(interleaved, separate))


def test_high_bit_depth_min_is_white_tiff_is_inverted():
    content = encode_image(65535 - RGB_IMAGE[..., 0].astype(np.uint16) * 257, "TIFF", tiffinfo={262: 0})
    assert compute_mean_error(read_image(content), GRAYSCALE_IMAGE) == 0


def test_narrow_value_range_is_stretched():
    assert (
        compute_mean_error(
            read_image(encode_image(RGB_IMAGE[..., 0].astype(np.uint16) + 32768, "PNG")), GRAYSCALE_IMAGE
        )
        == 0
    )


@pytest.mark.parametrize("expected", [RGB_IMAGE, RGB_IMAGE // 16, np.full((4, 4, 3), 200, np.uint8)])
def test_array_dtypes_decode_to_same_uint8_pixels(expected):
    for array in (
        expected / 255,
        expected.astype(np.float32),
        expected.astype(np.int64),
        expected.astype(np.uint16),
    ):
        assert np.array_equal(read_image(array), expected)


def test_boolean_and_non_finite_arrays_convert_to_uint8():
    assert read_image(np.array([[True, False]]))[0, :, 0].tolist() == [255, 0]
    assert read_image(np.array([[np.nan, -2, 6, np.inf]]))[0, :, 0].tolist() == [0, 0, 255, 255]


@pytest.mark.parametrize("mode", ["1", "L", "P", "CMYK", "LA", "RGBA"])
def test_pil_modes_convert_to_rgb(mode):
    image = Image.fromarray(RGB_IMAGE).convert(mode)
    assert np.array_equal(read_image(encode_image(image, "TIFF")), image.convert("RGB"))


def test_transparency_is_composited_on_white():
    rgba_pixels = np.array([[[0, 0, 0, 0], [0, 0, 0, 128], [9, 9, 9, 255]]], np.uint8)
    assert read_image(encode_image(rgba_pixels, "PNG"))[0, :, 0].tolist() == [255, 127, 9]
    assert read_image(encode_image(Image.new("P", (2, 2)), "PNG", transparency=0)).min() == 255


def test_icc_profile_is_applied_unless_corrupt():
    srgb_profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped_profile = (
        srgb_profile.replace(b"rXYZ", b"#XYZ").replace(b"bXYZ", b"rXYZ").replace(b"#XYZ", b"bXYZ")
    )
    assert (
        compute_mean_error(
            read_image(encode_image(RGB_IMAGE, "PNG", icc_profile=swapped_profile)), RGB_IMAGE[..., ::-1]
        )
        < 1
    )
    assert (
        compute_mean_error(read_image(encode_image(RGB_IMAGE, "PNG", icc_profile=b"damaged")), RGB_IMAGE) == 0
    )


def test_heic_decoding_requires_extra(monkeypatch):
    buffer = io.BytesIO()
    pytest.importorskip("pillow_heif").from_pillow(Image.fromarray(RGB_IMAGE)).save(buffer, quality=90)
    assert compute_mean_error(read_image(buffer.getvalue()), RGB_IMAGE) < 4
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ImageError, match="'heic' extra"):
        read_image(buffer.getvalue())


def test_pixel_limit_is_checked_from_header():
    content = bytearray(encode_image(RGB_IMAGE, "PNG"))
    content[16:24] = struct.pack(">II", 60_000, 60_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(ImageError, match="limit is 128 megapixels"):
        read_image(bytes(content))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("pixel_limit", [100, 64 * 48 - 1])
def test_pillow_pixel_limit_does_not_affect_jpeg_decoding(monkeypatch, progressive, pixel_limit):
    exif = Image.Exif()
    exif[0x0112] = 6
    values = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    Image.fromarray(values).save(buffer := io.BytesIO(), "JPEG", progressive=progressive, exif=exif)
    full_size = read_image(buffer.getvalue())
    downscaled = prepare(buffer.getvalue(), Preprocessing(6))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pixel_limit)
    assert np.array_equal(read_image(buffer.getvalue()), full_size)
    assert np.array_equal(prepare(buffer.getvalue(), Preprocessing(6)), downscaled)


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_threaded_200_megapixel_decoding_bounds_memory_and_imports(tmp_path):
    Image.new("L", (16320, 12240), 90).save(tmp_path / "huge.jpg")
    script = """
import sys
from concurrent.futures import ThreadPoolExecutor
from PIL import Image
pixel_limit = Image.MAX_IMAGE_PIXELS
from visionkit.images import *
assert image_size("huge.jpg") == (16320, 12240)
for pixels in ThreadPoolExecutor(4).map(lambda _: prepare("huge.jpg", Preprocessing()), range(4)):
    assert (pixels == 90).all()
assert read_image("huge.jpg").shape == (6120, 8160, 3)
assert Image.MAX_IMAGE_PIXELS == pixel_limit
assert not {"torch", "cv2", "pydicom", "pillow_heif"} & set(sys.modules)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    peak_kilobytes = subprocess.check_output([sys.executable, "-W", "error", "-c", script], cwd=tmp_path)
    assert int(peak_kilobytes) < 800_000


def test_sample_files_decode_in_every_format(shared_data):
    pytest.importorskip("pydicom")
    pytest.importorskip("pillow_heif")
    paths = find_images(shared_data / "formats")
    assert len(paths) > 50
    images = {path.name: read_image(path) for path in paths}
    for path in paths:
        assert images[path.name].shape == (*image_size(path)[::-1], 3)
        assert np.ptp(images[path.name]) > 60, path
    for name in ("Landscape_3.jpg", "Landscape_5.jpg", "Landscape_6.jpg", "Landscape_8.jpg"):
        assert compute_mean_error(images[name], images["Landscape_1.jpg"]) < 5
    assert compute_mean_error(images["pil_sample_cmyk.jpg"], images["pil_sample_rgb.jpg"]) < 12
