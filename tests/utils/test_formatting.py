from visionkit.utils.formatting import format_percent


def test_format_percent_does_not_round_to_0_or_100():
    actual = [format_percent(value) for value in (1, 0.9999, 0.0001, 0)]
    assert actual == ["100.0%", ">99.9%", "<0.1%", "0.0%"]
