import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def write_table(tmp_path):
    """Return a function that writes CSV lines next to the gray images `0.png` to `9.png`."""
    for index in range(10):
        Image.fromarray(np.full((8, 8, 3), 20 * index, np.uint8)).save(tmp_path / f"{index}.png")

    def write_lines(*lines):
        (tmp_path / "cases.csv").write_text("\n".join(lines))
        return tmp_path / "cases.csv"

    return write_lines
