"""Wrote the folders beside it, with release 0.1.0 on the PYTHONPATH and an empty /job as the working folder.

Only the size of the parts is forced, to keep the files small.
"""

import shutil
import signal
from pathlib import Path

import h5py
import numpy as np

from distgemm.cli import main, parts
from distgemm.files.stored import Plain

random = np.random.default_rng(0)
a, b, c = (random.integers(-99, 99, shape).astype(float) for shape in ((13, 5), (5, 11), (13, 11)))
write, parts.economic_part = Plain.write, lambda *_: (4, 8)


def write_and_stop(array, descriptor, starts, values):
    write(array, descriptor, starts, values)
    if starts == (4, 0):
        signal.raise_signal(signal.SIGUSR1)


def keep(name, line):
    try:
        assert main(["run", *line.split(), "--backend=cpu"]) == 0
    except SystemExit as stop:
        assert stop.code == 75
    shutil.copytree(".", Path(__file__).with_name(name))
    for path in Path().iterdir():
        path.unlink()


def save_arrays():
    for name, array in zip("ABC", (a, b, c)):
        np.save(name, array)


save_arrays()
keep("finished-update", "A.npy B.npy --c C.npy -o C.npy")
Plain.write = write_and_stop
save_arrays()
keep("stopped-npy", "A.npy B.npy --c C.npy --beta -2 -o D.npy")
with h5py.File("data.h5", "w") as file:
    file.update(a=a, b=b)
keep("stopped-hdf5", "data.h5:a data.h5:b -o data.h5:results/d")
# Release 0.1.0 knew nothing of this attribute, and multiplied the stored numbers.
np.save("B", b)
with h5py.File("packed.h5", "w") as file:
    file.create_dataset("a", data=a.astype(np.int16)).attrs["scale_factor"] = 0.5
keep("stopped-packed", "packed.h5:a B.npy -o D.npy")
