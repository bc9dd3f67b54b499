"""The autotuner's choices on disk."""

from distgemm.backends.cuda.cublaslt import tuning_cache


def test_the_tuning_cache_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tuning_cache.save("problem", (3, 1, 4))
    (entry,) = (path for path in tmp_path.rglob("*") if path.is_file())
    assert (tuning_cache.load("problem"), tuning_cache.load("another")) == ((3, 1, 4), None)
    for damage in (
        b"",
        b"[]",
        b"\xff",
        entry.read_bytes()[:-2],
        entry.read_bytes().replace(b'"version": 1', b'"version": 9'),
    ):
        entry.write_bytes(damage)
        assert tuning_cache.load("problem") is None
    tuning_cache.save("problem", (1,))
    assert tuning_cache.load("problem") == (1,)
