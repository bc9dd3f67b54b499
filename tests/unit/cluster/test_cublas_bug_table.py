"""Which of cuBLASLt's documented bugs each card and version has, and what each rules out."""

import pytest

import distgemm as dg
from distgemm.cluster.cublas_bugs import Choice, bugs_of, is_trusted, usable_capabilities

SPLIT_K, WIDE_LD, TENSOR_MEMORY, INT8 = "6580689", "CUB-9572", "5807900", "CUB-8874"
A100, H100, B200, B300, THOR, RTX_5090 = (8, 0), (9, 0), (10, 0), (10, 3), (11, 0), (12, 0)


@pytest.mark.parametrize(
    ("card", "versions", "expected"),
    [
        (H100, [120601, 120602, 130800, 140000], []),
        (H100, [120603, 120804, 120901, 130002, 130100, 130201], [SPLIT_K, WIDE_LD]),
        (H100, [120805, 120902, 130101, 130202, 130300, 130700, 130701], [SPLIT_K]),
        (H100, [130000], [SPLIT_K, WIDE_LD, INT8]),
        *[(card, [120800, 120901, 130100, 130201], [SPLIT_K, WIDE_LD, TENSOR_MEMORY]) for card in (B200, B300, THOR)],
        *[(card, [120902, 130101, 130300, 130700], [SPLIT_K]) for card in (B200, B300, THOR)],
        (B200, [130800], []),
        *[(card, [120901, 130002, 130100, 130700], []) for card in (A100, RTX_5090)],
        *[(card, [130000], [INT8]) for card in (A100, RTX_5090)],
    ],
)
def test_cards_and_versions(card, versions, expected):
    for version in versions:
        assert [bug.id for bug in bugs_of(card, version)] == expected, version


@pytest.mark.parametrize(
    ("card", "version", "expected"),
    [
        (H100, 130100, [True, False, False]),
        (H100, 130700, [True, False, True]),
        (B200, 130100, [False, False, False]),
        (B200, 130700, [True, False, True]),
        (B200, 130800, [True, True, True]),
    ],
)
def test_what_is_ruled_out(card, version, expected):
    bugs, choices = bugs_of(card, version), [(False, 2**31 - 1), (True, 256), (False, 2**31)]
    assert [is_trusted(Choice(66, *each), bugs) for each in choices] == expected
    assert all(is_trusted(Choice(21, *each), bugs) for each in choices)


def test_fp8_is_taken_away_with_its_only_algorithm():
    card = dg.TensorCoreCapabilities.for_compute_capability(*B200)
    assert usable_capabilities(card, bugs_of(B200, 130300), needs_int8=False) == card
    usable = usable_capabilities(card, bugs_of(B200, 130100), needs_int8=True)
    assert usable.int8_supported and not usable.fp8_supported


def test_int8_is_taken_away_or_refused():
    card = dg.TensorCoreCapabilities.for_compute_capability(*H100)
    assert usable_capabilities(card, bugs_of(H100, 130002), needs_int8=True) == card
    assert not usable_capabilities(card, bugs_of(H100, 130000), needs_int8=False).int8_supported
    with pytest.raises(dg.UnsupportedError, match=r"CUB-8874.*install cuBLAS 13\.0\.2 or newer"):
        usable_capabilities(card, bugs_of(H100, 130000), needs_int8=True)
