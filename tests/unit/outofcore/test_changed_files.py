"""A file that changes under a job, or between its runs, never leads to a wrong or unreadable result."""

import os
import signal
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.file_jobs import hidden_files, integers, run

from distgemm.outofcore import inputs
from distgemm.outofcore import job as engine
from distgemm.outofcore.files.arrays import Contiguous

A, B = integers(301, 20), integers(20, 290)
JOB = "A.npy B.npy -o D.npy --memory-limit 512KiB"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(engine, "_SAVE_SECONDS", (0, 0))
    np.save("A", A)
    np.save("B", B)


@pytest.fixture
def stop(at_call):
    def stopped_job(line):
        at_call(Contiguous, "write", 2, lambda: signal.raise_signal(signal.SIGUSR1))
        run(line, 75)

    return stopped_job


def partial_file():
    return next(Path().glob(".*.part"))


def open_map(name, array):
    """Writes to its pages leave the file's times alone, since they are dirty already."""
    if name.endswith(".npy"):
        np.save(name, array)
        mapped = np.load(name, "r+")
    else:
        with h5py.File(name, "w") as file:
            dataset = file.create_dataset("b", data=array, chunks=array.shape)
            offset = dataset.id.get_chunk_info(0).byte_offset
        mapped = np.memmap(name, float, "r+", offset, array.shape)
    mapped[:] = array
    return mapped


@pytest.mark.parametrize("name", ["B.npy", "B.h5"])
def test_an_input_that_is_rewritten_through_a_map_between_runs(stop, name):
    line, mapped = JOB.replace("B.npy", name), open_map(name, B)
    stop(line)
    mapped[11, 123] += 1
    assert f"{name} has changed" in run(f"{line} --resume", 2)
    run(line)
    assert_array_equal(np.load("D.npy"), A @ mapped)


def test_an_input_that_is_rewritten_through_a_map_during_the_job(at_call):
    mapped = open_map("B.npy", B)
    at_call(Contiguous, "write", 2, lambda: mapped.fill(1))
    assert "B.npy has changed during the job" in run(JOB, 1)
    assert not os.path.exists("D.npy") and hidden_files(Path()) == []


def test_the_sample_of_a_large_array_is_small_fixed_and_no_lattice(monkeypatch):
    from distgemm.outofcore.resume.samples import array_sample

    shape, read, pread = (256, 1 << 17), [], os.pread
    (np.arange(np.prod(shape), dtype="<u4") % 251).astype("u1").tofile("large")
    array, mapped = Contiguous(Path("large"), shape, np.dtype("u1")), np.memmap("large", "u1", "r+", shape=shape)
    with monkeypatch.context() as patch:
        patch.setattr(os, "pread", lambda file, length, place: read.append(length) or pread(file, length, place))
        samples = [array_sample(array)]
    assert samples == ["b9f0a7f698b8b970928e99a93e339a57"] and sum(read) < 5 << 20
    for index in (np.s_[0, 0], np.s_[-1, -1], np.s_[100], np.s_[:, 30000], np.s_[:, 100000]):
        mapped[index] += 1
        samples.append(array_sample(array))
    assert len(set(samples)) == len(samples)


def test_an_input_that_is_now_decoded_in_another_way(stop, monkeypatch):
    stop(JOB)
    open_array = inputs.open_array
    monkeypatch.setattr(inputs, "open_array", lambda *given: replace(open_array(*given), decoding="scaled"))
    assert "A.npy is now read differently" in run(f"{JOB} --resume", 2)


def zero_the_header():
    with partial_file().open("r+b") as file:
        file.write(bytes(64))


@pytest.mark.parametrize("name", ["D.npy", "D.h5", "D.safetensors"])
def test_a_damaged_header_is_never_published(stop, at_call, name):
    line = f"{JOB} -o {name} --verify"
    stop(line)
    zero_the_header()
    assert f"{partial_file()} is damaged" in run(f"{line} --resume", 2)
    at_call(Contiguous, "write", 2, zero_the_header)
    assert "has been damaged during the job" in run(line, 1)
    assert not os.path.exists(name) and hidden_files(Path()) == []


def test_damage_to_another_array_of_the_output_is_never_published(stop):
    with h5py.File("D.h5", "w") as file:
        file["precious"] = A
    stop(f"{JOB} -o D.h5:d")
    with h5py.File(partial_file(), "r+") as file:
        file["precious"][150, 3] += 1
    assert "is damaged" in run(f"{JOB} -o D.h5:d --resume", 2)


@pytest.mark.parametrize("name", ["D.npy", "D.raw"])
def test_a_partial_file_that_shrinks(at_call, name):
    at_call(engine.FileProduct, "multiply", 3, lambda: os.truncate(partial_file(), 1000))
    assert ".part has been cut short" in run(f"{JOB} -o {name}", 1)
    assert not os.path.exists(name)


def test_a_converted_copy_that_loses_its_last_element(at_call, monkeypatch):
    def shrink():
        os.truncate(next(Path().glob(".distgemm.*.a")), A.nbytes - 8)

    np.save("A", A.astype(">f8"))
    monkeypatch.setattr(engine, "_LOADED_BYTES", 0)
    at_call(Contiguous, "write", 3, shrink)
    assert ".a has changed during the job" in run(f"{JOB} --verify", 1)
    run(f"{JOB} --resume")
    assert_array_equal(np.load("D.npy"), A @ B)


def test_an_input_that_shrinks_while_it_is_decoded(at_call, monkeypatch):
    np.savez_compressed("A", A)
    monkeypatch.setattr(engine, "_LOADED_BYTES", 0)
    at_call(inputs.Input, "copy", 1, lambda: os.truncate("A.npz", 100))
    assert "A.npz has changed during the job" in run(JOB.replace("A.npy", "A.npz"), 1)
