"""More seeds of the simulator's contractions than `make test` has time for."""

import pytest
from support.simulated_einsums import run_einsum


@pytest.mark.parametrize("has_device", [False, True])
@pytest.mark.parametrize("most_unpriced", [0, 1 << 18])
def test_random_contractions(has_device, most_unpriced, monkeypatch):
    monkeypatch.setattr("distgemm.compiler.legalize.contraction._MOST_UNPRICED", most_unpriced)
    for seed in range(1000, 1100):
        run_einsum(seed, 1 + seed % 7, has_device, emulated=seed % 13 == 0)
    for seed in range(12):
        run_einsum(seed, 1 + seed % 3, has_device, 40_000, extents=(5, 9, 11))
