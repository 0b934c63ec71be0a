import io
import sys
from pathlib import Path

import numpy as np
import pytest

from visionkit.datasets import ImageDataset
from visionkit.datasets.intensity_windows import resolve_auto_window
from visionkit.errors import ImageError
from visionkit.images import Preprocessing, decoding, find_images, image_size, prepare, read_image

pydicom = pytest.importorskip("pydicom")
RAMP = np.array([[0, 1000, 1500, 2000, 4000]], np.uint16)
SAMPLE_DIRECTORY = Path(pydicom.__file__).parent / "data" / "test_files"


def encode_dicom(values, interpretation="MONOCHROME2", **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(values, interpretation, 8 if values.dtype == np.uint8 else 12)
    dataset.update(tags)
    buffer = io.BytesIO()
    dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({}, [0, 64, 96, 128, 255]),
        ({"interpretation": "MONOCHROME1"}, [255, 191, 159, 127, 0]),
        ({"WindowCenter": [1500, 9], "WindowWidth": [1000, 9]}, [0, 0, 128, 255, 255]),
        ({"WindowCenter": 1500, "WindowWidth": 1000, "VOILUTFunction": "SIGMOID"}, [1, 30, 128, 225, 255]),
        (
            {"WindowCenter": 0, "WindowWidth": 400, "RescaleSlope": 1, "RescaleIntercept": -1000},
            [0, 128, 255, 255, 255],
        ),
    ],
)
def test_grayscale_dicom_applies_window(tags, expected):
    content = encode_dicom(RAMP, **tags)
    assert read_image(content)[0, :, 0].tolist() == pytest.approx(expected, abs=1)
    assert image_size(content) == (5, 1)


def test_multi_frame_dicom_logs_warning(capsys):
    decoding._multi_frame_warning_shown.clear()
    read_image(encode_dicom(RAMP))
    assert not capsys.readouterr().err
    read_image(encode_dicom(np.stack([RAMP, RAMP])))
    assert "Only the first frame of such files is read" in capsys.readouterr().err


def test_rgb_dicom_decodes_first_frame():
    frames = np.arange(48, dtype=np.uint8).reshape(2, 2, 4, 3)
    assert np.array_equal(read_image(encode_dicom(frames, "RGB")), frames[0])


@pytest.mark.parametrize("end_offset", [140, -4])
def test_truncated_dicom_is_rejected(end_offset):
    with pytest.raises(ImageError):
        read_image(encode_dicom(RAMP)[:end_offset])


def test_lossless_jpeg_matches_rle():
    pytest.importorskip("libjpeg")
    lossless, expected = (
        read_image(SAMPLE_DIRECTORY / name) for name in ("SC_rgb_jpeg_gdcm.dcm", "SC_rgb_rle.dcm")
    )
    assert np.array_equal(lossless, expected)


def test_missing_decoder_error_names_package(monkeypatch):
    monkeypatch.setattr(pydicom.pixels.decoders.base.Decoder, "is_available", False)
    with pytest.raises(ImageError, match=r"Lossless.*pylibjpeg-libjpeg"):
        read_image(SAMPLE_DIRECTORY / "SC_rgb_jpeg_gdcm.dcm")


def test_missing_dicom_extra_allows_discovery_and_fails_decoding(tmp_path, monkeypatch):
    for name in ("IM0001", "1.2.840.5", "DICOMDIR"):
        (tmp_path / name).write_bytes(encode_dicom(RAMP))
    monkeypatch.setitem(sys.modules, "pydicom", None)
    assert [path.name for path in find_images(tmp_path)] == ["1.2.840.5", "IM0001"]
    with pytest.raises(ImageError, match="'dicom' extra"):
        read_image(tmp_path / "IM0001")


@pytest.mark.parametrize("interpretation", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize("padding_limit", [None, -1990])
def test_padding_is_black_and_excluded_from_range(interpretation, padding_limit):
    values = np.array([[-2000, padding_limit or -2000, 0, 40, 120]], np.int16)
    dataset = pydicom.dcmread(
        io.BytesIO(encode_dicom(values, interpretation, RescaleSlope=2, RescaleIntercept=-1024))
    )
    dataset.add_new("PixelPaddingValue", "SS", -2000)
    dataset.add_new("PixelPaddingRangeLimit", "SS", padding_limit)
    dataset.save_as(buffer := io.BytesIO())
    expected_tissue = [0, 85, 255] if interpretation == "MONOCHROME2" else [255, 170, 0]
    assert read_image(buffer.getvalue())[0, :, 0].tolist() == [0, 0, *expected_tissue]
    format_1_pixels = prepare(buffer.getvalue(), Preprocessing(1, width=5, window="format 1"))
    assert np.ptp(format_1_pixels[0, 2:]) == 14


def test_explicit_window_overrides_tags_and_uses_rescaled_units():
    preprocessing = Preprocessing(1, width=5, window=(0, 2000))
    files = [
        encode_dicom(RAMP, WindowCenter=100, WindowWidth=50),
        encode_dicom(RAMP // 2 + 500, RescaleSlope=2, RescaleIntercept=-1000),
        encode_dicom(4095 - RAMP, "MONOCHROME1"),
    ]
    for content in files:
        assert prepare(content, preprocessing)[0, :, 0].tolist() == pytest.approx(
            [0, 128, 191, 255, 255], abs=1
        )


@pytest.mark.parametrize("name", ["scan.dcm", "IM0001"])
@pytest.mark.parametrize("header_variant", ["marker", "meta", "implicit", "explicit"])
def test_dicom_without_preamble_is_discovered_and_decoded(tmp_path, name, header_variant):
    content = encode_dicom(RAMP)
    if header_variant in ("marker", "meta"):
        (tmp_path / name).write_bytes(content[128 if header_variant == "marker" else 132 :])
    else:
        headerless = pydicom.Dataset()
        headerless.update(pydicom.dcmread(io.BytesIO(content)))
        headerless.save_as(tmp_path / name, implicit_vr=header_variant == "implicit", little_endian=True)
    (tmp_path / "LICENSE").write_text("Some words. " * 20)
    assert find_images(tmp_path) == [tmp_path / name]
    assert np.array_equal(read_image(tmp_path / name), read_image(content))


def resolve_windows(files):
    dataset = ImageDataset(files, np.arange(len(files)) % 2)
    return resolve_auto_window(Preprocessing(), dataset, np.arange(len(files))).window


def test_auto_window_merges_window_tags():
    (window,) = resolve_windows(
        [encode_dicom(RAMP, WindowCenter=center, WindowWidth=400) for center in (1000, 1100) * 4]
    )
    assert (window.black, window.white) == ((800,), (1299,))


@pytest.mark.parametrize(("modality", "expected_window_count"), [("CT", 1), ("MR", 2)])
def test_auto_window_splits_by_gain_for_mr_but_not_ct(modality, expected_window_count):
    tags = {"Modality": modality, "RescaleSlope": 1, "RescaleIntercept": -1000}
    files = [encode_dicom(RAMP // (1, 1, 4, 4)[index % 4], **tags) for index in range(16)]
    assert len(resolve_windows(files)) == expected_window_count


def test_high_throughput_jpeg_2000_decodes_losslessly():
    pytest.importorskip("openjpeg")
    imagecodecs = pytest.importorskip("imagecodecs", "2026.1.1")  # provides the HTJ2K encoder

    values = np.tile(RAMP, (40, 8))
    dataset = pydicom.dcmread(io.BytesIO(encode_dicom(values)))
    dataset.PixelData = pydicom.encaps.encapsulate([bytes(imagecodecs.htj2k_encode(values, reversible=True))])
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.HTJ2KLossless
    dataset.save_as(buffer := io.BytesIO())
    assert np.array_equal(read_image(buffer.getvalue()), read_image(encode_dicom(values)))


@pytest.mark.parametrize(
    "sequence_keyword", ["SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"]
)
def test_enhanced_dicom_matches_classic_dicom(sequence_keyword):
    def make_sequence(**tags):
        (item := pydicom.Dataset()).update(tags)
        return [item]

    rescale = {"RescaleSlope": 1, "RescaleIntercept": -1000}
    window = {"WindowCenter": 400, "WindowWidth": 900}
    group = make_sequence(
        PixelValueTransformationSequence=make_sequence(**rescale), FrameVOILUTSequence=make_sequence(**window)
    )
    enhanced = encode_dicom(RAMP, **{sequence_keyword: group})
    classic = encode_dicom(RAMP, **rescale, **window)
    for window_option, reference in (
        ("each", classic),
        ((0, 2000), classic),
        ("format 1", encode_dicom(RAMP)),
    ):
        preprocessing = Preprocessing(1, width=5, window=window_option)
        assert prepare(enhanced, preprocessing).tolist() == prepare(reference, preprocessing).tolist()
