"""Files as NumPy writes them."""

import numpy as np

from distgemm.outofcore.files.npy import open_npy
from distgemm.problem import elements as el


def test_an_fp8_file_as_numpy_writes_it(tmp_path):
    values = np.arange(4).astype(el.E5M2.dtype)
    np.save(tmp_path / "a.npy", values)
    assert open_npy(tmp_path / "a.npy").map().tobytes() == values.tobytes()
