import pytest

from visionkit.utils.display_names import create_path_formatter


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["/d/cat/p1/1.jpg", "/d/cats/p1/1.jpg"], ["cat/p1/1.jpg", "cats/p1/1.jpg"]),
        (["/d/flat/1.jpg"], ["1.jpg"]),
        (["digits#1", "/d/a/1.jpg", "/d/b/1.jpg"], ["digits#1", "a/1.jpg", "b/1.jpg"]),
        (["/home/me/a/1.jpg", "/mnt/b/1.jpg"], ["~/a/1.jpg", "mnt/b/1.jpg"]),
        (["/home/me/a/1.jpg", "/home/me/b/1.jpg"], ["a/1.jpg", "b/1.jpg"]),
        ([], []),
    ],
)
def test_path_formatter_strips_common_directory(monkeypatch, paths, expected):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, "/home/me")
    assert list(map(create_path_formatter(paths), paths)) == expected


def test_path_formatter_appends_label():
    assert create_path_formatter(["/d/a/1.jpg", "/d/b/1.jpg"])("/d/a/1.jpg", "benign") == "a/1.jpg (benign)"
