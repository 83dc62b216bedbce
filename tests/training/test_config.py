import pytest

from buzzasr import BuzzError
from buzzasr.training.config import parse_overrides


def test_overrides_are_converted_to_the_types_of_their_fields():
    overrides = {"alpha": "0.25", "max_steps": "7", "compile": "false", "dev_utterances": "none", "keep": "'"}
    assert list(parse_overrides(overrides).values()) == [0.25, 7, False, None, "'"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"alfa": 1}, "alpha"), ({"alpha": "2"}, "less than or equal to 1"), ({"decoder_rate": "nan"}, "finite")],
)
def test_invalid_overrides_are_explained(overrides, message):
    with pytest.raises(BuzzError, match=message):
        parse_overrides(overrides)
