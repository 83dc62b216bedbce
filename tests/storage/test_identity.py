import pytest

from buzzasr import BuzzError
from buzzasr.storage.identity import compute_digest, list_changes, require_no_changes


@pytest.mark.parametrize(
    ("stored", "requested", "expected"),
    [
        ({"seed": 1}, {"seed": 1}, []),
        ({"seed": 1}, {"seed": 2}, ["seed was 1, and is 2"]),
        ({}, {"seed": 0}, ["seed was not set, and is 0"]),
        ({"run": {"seed": 1}}, {"run": {}}, ["in run, seed was 1, and is not set"]),
        ({"corpus": "ab12"}, {"corpus": "cd34"}, ["the corpus has changed"]),
    ],
)
def test_changes_are_described_by_name(stored, requested, expected):
    assert list_changes(stored, requested, digest_keys=["corpus"]) == expected


def test_changes_are_refused_with_the_directory_and_a_remedy(tmp_path):
    with pytest.raises(BuzzError, match=r"contains a sweep with other settings: a; b\. Give another --out\.$"):
        require_no_changes(["a", "b"], tmp_path, "a sweep")


def test_digests_keep_the_values_that_runs_store():
    assert compute_digest([("train", "ა", None, 1.5)]) == "55da924deb9752b2"
