"""Jobs that release 0.1.0 left behind go on in this one. `0.1.0/jobs/write_jobs.py` made their files."""

import hashlib
import json
import shutil
import signal
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.file_jobs import hidden_files, run

from distgemm.outofcore import product as file_product
from distgemm.outofcore.files.arrays import Contiguous, slices

DATA = Path(__file__).with_name("0.1.0") / "jobs"
JOBS = {
    "stopped-npy": "A.npy B.npy --c C.npy --beta -2 -o D.npy --resume",
    "stopped-hdf5": "data.h5:a data.h5:b -o data.h5:results/d --resume",
    "stopped-packed": "packed.h5:a B.npy -o D.npy --resume",
    "finished-update": "A.npy B.npy --c C.npy -o C.npy --resume",
}
A, B, C = (np.load(DATA / "stopped-npy" / f"{name}.npy") for name in "ABC")
SAVED = np.zeros(C.shape, bool)
SAVED[:4] = SAVED[4:8, :8] = True


def checksum(fields):
    return hashlib.sha256(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def stamp(path):
    return f"{path.stat().st_size} bytes, modified at {path.stat().st_mtime_ns} ns"


@pytest.fixture
def restore(tmp_path, monkeypatch):
    """Git keeps neither places nor times, so the record gets those of the copies, in the words of version 1."""

    def restored(name):
        folder = shutil.copytree(DATA / name, tmp_path.resolve() / name)
        monkeypatch.chdir(folder)
        (path,) = folder.glob(".*.resume")
        fields = json.loads(path.read_text())
        assert fields.pop("sha256") == checksum(fields) and fields["version"] == 1
        fields["options"] = {flag: text.replace("/job/", f"{folder}/") for flag, text in fields["options"].items()}
        files = [folder / Path(old).name for old in fields["files"]]
        fields["files"] = {str(file): f"{stamp(file)}, changed at {file.stat().st_ctime_ns} ns" for file in files}
        if fields["published"]:
            fields["published"] = stamp(Path(fields["options"]["--output"]))
        path.write_text(json.dumps({**fields, "sha256": checksum(fields)}))
        return JOBS[name]

    return restored


def check_result(name):
    if name == "stopped-npy":
        assert_array_equal(np.load("D.npy"), A @ B - 2 * C)
        assert hidden_files(Path()) == []
        return
    with h5py.File("data.h5") as file:
        np.testing.assert_equal([file[key][:] for key in ("a", "b", "results/d")], [A, B, A @ B])


@pytest.mark.parametrize("name", ["stopped-npy", "stopped-hdf5"])
def test_only_the_rest_is_computed(restore, monkeypatch, name):
    written, write = np.zeros(C.shape, int), Contiguous.write

    def counting(array, descriptor, starts, values):
        written[slices(starts, values.shape)] += 1
        write(array, descriptor, starts, values)

    monkeypatch.setattr(Contiguous, "write", counting)
    assert run(f"{restore(name)} --verify")["resumed"] == pytest.approx(SAVED.mean())
    assert_array_equal(written, ~SAVED)
    check_result(name)


@pytest.mark.parametrize("name", ["stopped-npy", "stopped-hdf5"])
def test_the_job_can_be_stopped_again(restore, monkeypatch, name):
    line, write = restore(name), Contiguous.write
    with monkeypatch.context() as patch:
        patch.setattr(file_product, "economic_part", lambda *_: (2, 2))
        patch.setattr(Contiguous, "write", lambda *given: (write(*given), signal.raise_signal(signal.SIGUSR1)))
        run(line, 75)
    assert run(line)["resumed"] == pytest.approx((SAVED.sum() + 4) / SAVED.size)
    check_result(name)


@pytest.mark.parametrize("name", ["stopped-npy", "stopped-hdf5"])
def test_a_damaged_header_is_refused(restore, name):
    line = restore(name)
    with next(Path().glob(".*.part")).open("r+b") as file:
        file.write(bytes(64))
    assert "is damaged" in run(line, 2)


def test_an_input_that_is_now_read_differently_is_refused(restore):
    line = restore("stopped-packed")
    assert "packed.h5 is now read differently" in run(line, 2)
    run(line.removesuffix(" --resume"))
    assert_array_equal(np.load("D.npy"), 0.5 * A @ B)


def test_a_finished_update_is_not_applied_again(restore):
    line = restore("finished-update")
    assert [run(each)["parts"] for each in (line, f"{line} --alpha 2", line)] == [0, 1, 0]
    assert_array_equal(np.load("C.npy"), C + 3 * A @ B)


def test_a_finished_update_runs_again_on_a_new_file(restore):
    line = restore("finished-update")
    np.save("C", 5 * C)
    run(line)
    assert_array_equal(np.load("C.npy"), 5 * C + A @ B)
