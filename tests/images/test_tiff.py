import io
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from visionkit.errors import ImageError
from visionkit.images import Preprocessing, image_size, prepare, read_image, read_mask

BANDS = np.random.default_rng(0).integers(0, 4096, (40, 40, 13)).astype(np.uint16)
RAMP = np.linspace(0, 1, 24 * 32).reshape(24, 32)


def encode_tiff(values, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, values, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("compression", [None, "lzw", "zlib", "zstd"])
@pytest.mark.parametrize("planar_config", ["contig", "separate"])
@pytest.mark.parametrize(("band_count", "dtype"), [(2, "f4"), (3, "u2"), (4, "u1"), (5, "i2"), (13, "u2")])
def test_multiband_tiff_matches_array(band_count, dtype, planar_config, compression):
    values = BANDS[..., :band_count].astype(dtype)
    stored_values = values if planar_config == "contig" else values.transpose(2, 0, 1)
    content = encode_tiff(
        stored_values, photometric="minisblack", planarconfig=planar_config, compression=compression
    )
    preprocessing = Preprocessing(20, band_count, window=(0, 4095))
    assert np.array_equal(prepare(content, preprocessing), prepare(values, preprocessing))
    assert read_image(content).shape == (40, 40, 3)


def test_tiff_with_one_row_per_page_decodes_completely():
    preprocessing = Preprocessing(40, 13)
    assert np.array_equal(prepare(encode_tiff(BANDS), preprocessing), prepare(BANDS, preprocessing))


@pytest.mark.parametrize(("channels", "reason"), [(3, "it has 13 bands"), (5, r"width, 5\); got 13 bands")])
def test_prepare_rejects_band_count_mismatch(channels, reason):
    with pytest.raises(ImageError, match=reason):
        prepare(
            encode_tiff(BANDS, photometric="minisblack", planarconfig="contig"), Preprocessing(8, channels)
        )


def test_extra_band_is_alpha_only_if_tagged():
    values = np.full((32, 32, 4), [3276, 1638, 410, 0], np.uint16)
    values[0, 0, 3] = 4095
    infrared, transparent = (
        encode_tiff(values, photometric="rgb", extrasamples=[sample_type])
        for sample_type in ("unspecified", "unassalpha")
    )
    assert read_image(infrared)[9, 9].tolist() == [204, 102, 26]
    assert read_image(transparent)[9, 9].tolist() == [255, 255, 255]
    assert (
        prepare(infrared, Preprocessing(32, window="format 1")).tolist() == read_image(transparent).tolist()
    )


@pytest.mark.parametrize(
    ("dtype", "nodata_value", "nodata_tag"),
    [
        ("i2", -9999, "-9999"),
        ("u2", 65535, "65535"),
        ("f4", -3.4028235e38, "-3.40282e+38"),
        ("f4", np.nan, "nan"),
    ],
)
def test_nodata_is_black_and_excluded_from_range(dtype, nodata_value, nodata_tag):
    values = (5000 + 900 * RAMP).astype(dtype)
    values[:, :8] = nodata_value
    pixels = read_image(encode_tiff(values, extratags=[(42113, "s", 0, nodata_tag)]))
    assert (pixels[:, :8].max(), pixels[:, 8:].min(), pixels[:, 8:].max()) == (0, 0, 255)
    assert pixels[:, 8:].mean() == pytest.approx(127, abs=2)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_high_bit_depth_tiff_applies_orientation(orientation):
    grayscale = np.rint(RAMP * 255).astype(np.uint8)
    image = Image.fromarray(grayscale)
    image.getexif()[274] = orientation
    content = encode_tiff(grayscale.astype(np.uint16) * 257, extratags=[(274, "H", 1, orientation)])
    assert np.array_equal(read_image(content)[..., 0], ImageOps.exif_transpose(image))
    assert image_size(content) == ImageOps.exif_transpose(image).size


def test_high_bit_depth_mask_preserves_small_label_values(tmp_path):
    (tmp_path / "mask.tif").write_bytes(encode_tiff(np.array([[0, 1, 9]], np.uint16)))
    assert read_mask([tmp_path / "mask.tif"], (3, 1)).tolist() == [[False, True, True]]


def test_pixel_limit_accounts_for_band_count():
    content = encode_tiff(BANDS, photometric="minisblack", planarconfig="contig")
    for tag in (256, 257):
        content = content.replace(*(struct.pack("<HHII", tag, 4, 1, size) for size in (40, 7000)))
    with pytest.raises(ImageError, match="limit is 39 megapixels"):
        read_image(content)


def test_format_1_preprocessing_accepts_grayscale_with_extra_band():
    values = np.full((8, 8, 2), [90, 255], np.uint8)
    content = encode_tiff(
        values, photometric="minisblack", planarconfig="contig", extrasamples=["unspecified"]
    )
    assert (prepare(content, Preprocessing(8, window="format 1")) == 90).all()


@pytest.mark.parametrize("compression", [None, "lzw", "jpeg2000", "jpegxl", "lerc", "webp"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_big_endian_bigtiff_is_decoded_with_any_codec(compression, orientation):
    values = BANDS[:24, :, :3].astype(np.uint8)
    tags = [(274, "H", 1, orientation)]
    content = encode_tiff(values, compression=compression, bigtiff=True, byteorder=">", extratags=tags)
    expected = values if orientation == 1 else np.rot90(values, -1)
    assert np.array_equal(read_image(content), expected)
    assert image_size(content) == expected.shape[1::-1]


@pytest.mark.parametrize(
    ("bands", "options"),
    [
        (0, {"photometric": "miniswhite"}),
        (0, {"colormap": np.tile(BANDS[0, :32, :3].T, 8) * 16}),
        (slice(4), {"photometric": "separated"}),
        (slice(4), {"photometric": "rgb", "extrasamples": ["assocalpha"]}),
        (slice(2), {"photometric": "minisblack", "extrasamples": ["unassalpha"]}),
    ],
)
def test_tiff_codec_does_not_change_colors(bands, options):
    values = BANDS[..., bands].astype(np.uint8)
    expected = read_image(encode_tiff(values, **options))
    assert np.array_equal(read_image(encode_tiff(values, compression="lerc", **options)), expected)


@pytest.mark.parametrize(("container", "bit_depth"), [("jp2", 12), ("jp2", 16), ("j2k", 16)])
def test_12_bit_color_jpeg_2000_matches_tiff(container, bit_depth):
    values = BANDS[..., :3].copy()
    values[:4] = 4095
    content = imagecodecs.jpeg2k_encode(values, level=0, codecformat=container, bitspersample=bit_depth)
    assert np.array_equal(read_image(content), read_image(encode_tiff(values)))
