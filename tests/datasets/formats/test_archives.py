import io
import os
import shutil
import struct
import tarfile
import unicodedata
import zipfile
import zlib
from pathlib import Path
from types import SimpleNamespace

import pytest

import visionkit
from visionkit.datasets import open_data
from visionkit.datasets.formats import archives
from visionkit.datasets.formats.archives import unpack_archive
from visionkit.errors import DataError
from visionkit.provenance import find_run_images
from visionkit.runs import RunDirectory


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("VISIONKIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(params=["set.zip", "set.tar.gz"])
def write_archive(request, tmp_path):
    def write_members(*names):
        path = tmp_path / request.param
        if path.suffix == ".zip":
            with zipfile.ZipFile(path, "w") as zip_file:
                for name in names:
                    zip_file.writestr(name, "content")
        else:
            with tarfile.open(path, "w:gz") as tar_file:
                for member_info in map(tarfile.TarInfo, names):
                    member_info.size = 7
                    tar_file.addfile(member_info, io.BytesIO(b"content"))
        return path

    return write_members


def test_archive_is_unpacked_once_per_content(write_archive):
    directory = unpack_archive(path := write_archive("é/1.png", "b\\2.png"))
    assert (directory / "é/1.png").read_text() == (directory / "b/2.png").read_text() == "content"
    os.utime(directory / "b/2.png", (1, 1))
    assert (unpack_archive(path) / "b/2.png").stat().st_mtime == 1
    assert (unpack_archive(write_archive("a/2.png")) / "a/2.png").exists()


@pytest.mark.parametrize("member_name", ["../out", "a/../../out", "{}/out", "..\\out", "C:out"])
def test_path_traversal_is_rejected(write_archive, tmp_path, member_name):
    with pytest.raises(DataError, match="outside the extraction directory"):
        unpack_archive(write_archive(member_name.format(tmp_path)))
    assert not list(tmp_path.rglob("out"))


@pytest.mark.parametrize("names", [("a/1.png", "A/2.png"), ("a/x.png", "a/X.png")])
def test_case_insensitive_name_collision_is_rejected(write_archive, monkeypatch, names):
    def exists_ignoring_case(path):
        return os.path.isdir(path.parent) and path.name.lower() in map(str.lower, os.listdir(path.parent))

    monkeypatch.setattr(Path, "exists", exists_ignoring_case)
    assert len([*unpack_archive(write_archive("a/1.png", "./a/2.png", "b/1.png")).glob("*/*")]) == 3
    with pytest.raises(DataError, match="file system treats as identical"):
        unpack_archive(write_archive(*names))


def test_invalid_windows_name_is_rejected_on_windows(write_archive, monkeypatch):
    monkeypatch.setattr(archives, "sys", SimpleNamespace(platform="win32"))
    with pytest.raises(DataError, match=r"12:30\.png', which is an invalid file name on Windows"):
        unpack_archive(write_archive("a/12:30.png"))


def test_unpack_retries_after_transient_permission_error(write_archive, monkeypatch):
    pending_errors = [PermissionError(13, "Access is denied")]
    replace = Path.replace

    def replace_or_raise(source, target):
        if pending_errors:
            raise pending_errors.pop()
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_or_raise)
    assert (unpack_archive(write_archive("a/1.png")) / "a/1.png").exists()
    assert not pending_errors


@pytest.mark.parametrize("limit_name", ["MAX_FILE_COUNT", "MAX_UNPACKED_BYTES"])
def test_archive_exceeding_limit_is_rejected(write_archive, monkeypatch, limit_name):
    monkeypatch.setattr(archives, limit_name, 1)
    with pytest.raises(DataError, match="exceeds the limit of"):
        unpack_archive(write_archive("a", "b"))


def test_corrupt_archive_leaves_no_partial_directory(write_archive, cache_directory):
    path = write_archive("a", "b")
    content = path.read_bytes()
    path.write_bytes(content.replace(b"bcontent", b"bdamaged") if path.suffix == ".zip" else content[:60])
    with pytest.raises(DataError, match="download it again"):
        unpack_archive(path)
    assert not any(entry.is_dir() for entry in cache_directory.glob("unpacked/*"))


@pytest.mark.links
def test_internal_symlink_is_copied_and_external_symlink_is_rejected(tmp_path):
    (tmp_path / "own.txt").write_text("mine")
    (tmp_path / "set").mkdir()
    (tmp_path / "set/1.png").write_text("content")
    (tmp_path / "set/2.png").symlink_to("1.png")
    copied_path = (
        unpack_archive(tmp_path / shutil.make_archive(tmp_path / "inner", "tar", tmp_path / "set")) / "2.png"
    )
    assert (copied_path.read_text(), copied_path.is_symlink()) == ("content", False)
    (tmp_path / "set/3.png").symlink_to(tmp_path / "own.txt")
    with pytest.raises(DataError, match="Unpack it manually"):
        unpack_archive(tmp_path / shutil.make_archive(tmp_path / "outer", "tar", tmp_path / "set"))


@pytest.mark.parametrize("archive_format", ["zip", "gztar", "zstdtar"])
def test_archive_and_directory_have_equal_fingerprints(photos, tmp_path, archive_format):
    archive_dataset = open_data(
        shutil.make_archive(tmp_path / "photos", archive_format, photos.parent, photos.name)
    )
    assert archive_dataset.fingerprint == open_data(photos).fingerprint


def test_run_images_resolve_after_cache_clear(photos, tmp_path, cli, cache_directory):
    visionkit.train(shutil.make_archive(tmp_path / "photos", "zip", photos), tmp_path / "run", epochs=1)
    assert cli("cache", "--clear")[0] == 0
    assert not list(cache_directory.glob("unpacked/*"))
    assert not find_run_images(RunDirectory(tmp_path / "run")).missing_images


def write_raw_name_archive(path, classes, create_system):
    """Write an archive with the raw bytes in `classes` as directory names and no declared encoding."""
    if create_system is None:
        with tarfile.open(
            path := path / "set.tar", "w", format=tarfile.GNU_FORMAT, encoding="latin-1"
        ) as tar_file:
            for name in classes:
                tar_file.addfile(tarfile.TarInfo(f"{name.decode('latin-1')}/1.png"))
        return path
    placeholders = {"QZ"[index] * len(name) + "/": name + b"/" for index, name in enumerate(classes)}
    with zipfile.ZipFile(path := path / "set.zip", "w") as zip_file:
        for member_info in (zipfile.ZipInfo(f"{directory}1.png") for directory in placeholders):
            member_info.create_system = create_system
            zip_file.writestr(member_info, "content")
    for directory, name in placeholders.items():
        path.write_bytes(path.read_bytes().replace(directory.encode(), name))
    return path


@pytest.mark.parametrize("create_system", [3, None])
def test_macos_nfd_names_are_normalized(tmp_path, create_system):
    names = [unicodedata.normalize("NFD", name).encode() for name in ("Käfer", "猫")]
    assert open_data(write_raw_name_archive(tmp_path, names, create_system)).classes == ["Käfer", "猫"]


@pytest.mark.parametrize(
    ("names", "code_page", "create_system"),
    [("Käfer Bär", "cp850", 0), ("猫 毛", "gbk", 0), ("猫 犬", "cp932", 3), ("Käfer Bär", "latin-1", None)],
)
def test_legacy_code_page_names_are_rejected_even_if_valid_utf8(tmp_path, names, code_page, create_system):
    with pytest.raises(
        DataError, match=r"does not declare the encoding of file names such as \S*\?\S*/1\.png"
    ):
        open_data(
            write_raw_name_archive(
                tmp_path, [name.encode(code_page) for name in names.split()], create_system
            )
        )


def test_tar_owner_and_attributes_may_use_any_encoding(tmp_path):
    member_info = tarfile.TarInfo("Käfer/1.png")
    member_info.uname = "j\udcfcrgen"
    member_info.pax_headers = {"SCHILY.xattr.com.apple.provenance": "\x01\udcfe"}
    with tarfile.open(tmp_path / "set.tar", "w", encoding="utf-8") as tar_file:
        tar_file.addfile(member_info)
    assert (unpack_archive(tmp_path / "set.tar") / "Käfer/1.png").exists()


def test_zip_uses_unicode_path_field_and_allows_non_utf8_document_names(tmp_path):
    cp850_name = "Bär/1.png".encode("cp850")
    utf8_name = "Bär/1.png".encode()
    image_info = zipfile.ZipInfo("BQr/1.png")
    document_info = zipfile.ZipInfo("LQame.txt")
    image_info.extra = struct.pack("<HHBL", 0x7075, 5 + len(utf8_name), 1, zlib.crc32(cp850_name)) + utf8_name
    with zipfile.ZipFile(path := tmp_path / "set.zip", "w") as zip_file:
        for member_info in (image_info, document_info):
            member_info.create_system = 0
            zip_file.writestr(member_info, "content")
    path.write_bytes(path.read_bytes().replace(b"BQr/1.png", cp850_name).replace(b"LQame", b"L\x82ame"))
    assert (unpack_archive(path) / "Bär/1.png").read_text() == "content"


def test_code_page_is_assumed_for_file_names_and_wrapper_directory(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "set.zip", "w") as zip_file:
        for member_info in map(zipfile.ZipInfo, ["fQQr/ok/SZZo.png", "fQQr/worn/1.png"]):
            member_info.create_system = 0
            zip_file.writestr(member_info, "content")
    content = path.read_bytes().replace(b"fQQr", "füür".encode("cp850"))
    path.write_bytes(content.replace(b"SZZo", "Sãão".encode("cp850")))
    dataset = open_data(path)
    assert dataset.classes == ["ok", "worn"]
    assert Path(dataset.paths[0]).parts[-3:] == ("füür", "ok", "Sãão.png")


@pytest.mark.skipif(os.name == "nt", reason="Windows forbids colons in file names")
def test_colon_after_digit_is_not_a_drive(write_archive):
    assert open_data(write_archive("0:ok/1.png", "1:worn/1.png")).classes == ["0:ok", "1:worn"]
