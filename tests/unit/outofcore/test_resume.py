"""A job that ends early loses nothing, and goes on only from what it can trust."""

import errno
import fcntl
import json
import os
import signal
from math import prod
from pathlib import Path
from unittest.mock import Mock

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.file_jobs import attempt, hidden_files, integers, run, throw

from distgemm.outofcore import job as engine
from distgemm.outofcore import product as file_product
from distgemm.outofcore import progress
from distgemm.outofcore.files.arrays import Contiguous, slices
from distgemm.outofcore.parts import Footprint, JobRates, economic_part, elements_in, parts_of, reproducible_part
from distgemm.outofcore.resume import lock, output

A, B, OLD = integers(301, 20), integers(20, 290), integers(301, 290)
JOB = "A.npy B.npy -o D.npy --memory-limit 512KiB"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(engine, "_SAVE_SECONDS", (0, 0))
    for name, array in {"A": A, "B": B, "D": OLD}.items():
        np.save(name, array)


@pytest.fixture
def stop(at_call):
    def stopped_job(line=JOB, number=signal.SIGUSR1):
        at_call(Contiguous, "write", 2, lambda: signal.raise_signal(number))
        assert f"stopped by {number.name}" in run(line, 75)

    return stopped_job


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_a_stopped_job_does_only_the_rest(stop, number):
    whole = run(f"{JOB} -o E.npy --resume")
    stop(number=number)
    assert_array_equal(np.load("D.npy"), OLD)
    report = run(f"{JOB} --resume --verify")
    assert (report["parts"], whole["resumed"]) == (whole["parts"] - 2, 0) and 0 < report["resumed"] < 1
    assert_array_equal(np.load("D.npy"), A @ B)
    assert hidden_files(Path()) == []


def test_the_rest_is_cut_anew_for_other_memory(stop):
    stop()
    stop("./A.npy B.npy -o D.npy --memory-limit 1MiB --resume --alpha 1 --split n")
    assert run("A.npy B.npy -o D.npy --resume")["parts"] <= 2
    assert_array_equal(np.load("D.npy"), A @ B)


def rewrite_keeping_the_time(path):
    status = os.stat(path)
    while os.stat(path).st_ctime_ns == status.st_ctime_ns:
        np.save(path, np.load(path) + 1)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def edit_record(old, new):
    record = Path(".D.npy.resume")
    record.write_text(record.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (None, "--alpha 2", "--alpha was 1.0, but is now 2.0"),
        (None, "--type-d f32", "--type-d was not given, but is now float32"),
        (None, "--epilog RELU", "--epilog was default, but is now relu"),
        (None, "--out-order col", "--out-order was row"),
        (None, "--c D.npy", "--c was not given"),
        (lambda: rewrite_keeping_the_time("B.npy"), "", "B.npy has changed"),
        (lambda: os.remove(next(Path().glob(".*.part"))), "", "is missing"),
        (lambda: os.truncate(next(Path().glob(".*.part")), 1000), "", "changed its size"),
        (lambda: edit_record('"offset": 128', '"offset": 120'), "", "checksum"),
        (lambda: edit_record('"version": 2', '"version": 3'), "", "its version is 3"),
    ],
)
def test_resuming_is_refused_after_a_change(stop, change, flags, message):
    stop()
    if change:
        change()
    left = hidden_files(Path())
    assert message in run(f"{JOB} --resume {flags}", 2)
    assert hidden_files(Path()) == left
    assert run(JOB)["resumed"] == 0 and hidden_files(Path()) == []
    assert_array_equal(np.load("D.npy"), A @ np.load("B.npy"))


def test_a_record_of_version_2_has_these_fields(stop):
    stop()
    record = json.loads(Path(".D.npy.resume").read_text())
    assert " ".join(record) == (
        "format version options files inputs token offset size surroundings unfinished name published sample verified "
        "history sha256"
    )
    assert (record["format"], record["version"]) == ("distgemm-resume", 2)
    assert record["unfinished"] == [[[64, 0], [237, 290]]]
    assert_array_equal(np.load(f".D.npy.{record['token']}.part")[:64], A[:64] @ B)


@pytest.mark.parametrize(("name", "number"), [("posix_fallocate", 1), ("pwrite", 4), ("fsync", 6)])
def test_a_full_disk(at_call, name, number):
    at_call(os, name, number, lambda: throw(OSError(errno.ENOSPC, "")))
    assert "No space left on device" in run(JOB, 1)
    assert_array_equal(np.load("D.npy"), OLD)
    assert (run(f"{JOB} --resume")["resumed"] > 0) == (name != "posix_fallocate")
    assert_array_equal(np.load("D.npy"), A @ B)


def test_short_writes_are_continued(monkeypatch):
    write = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda descriptor, data, place: write(descriptor, data[:5001], place))
    run(JOB)
    assert_array_equal(np.load("D.npy"), A @ B)


def test_verification_covers_the_parts_of_an_earlier_run(stop):
    stop()
    np.load(next(Path().glob(".*.part")), "r+")[3, 5] += 1
    assert "verification failed" in run(f"{JOB} --resume --verify", 1)
    assert_array_equal(np.load("D.npy"), OLD)
    assert hidden_files(Path()) == []


@pytest.mark.parametrize("place", [(0, 0, 0), (2, 49, 36), (1, 17, 20)])
def test_verification_in_boxes_misses_nothing(monkeypatch, at_call, place):
    monkeypatch.setattr("distgemm.outofcore.verification._steps", lambda extents: (2, 16, 10, 7))
    np.savez("x", a=integers(3, 20, 50), b=integers(20, 37), c=integers(50, 1), bias=integers(37), rows=integers(50))
    line = "x.npz:a x.npz:b --trans-a T --c x.npz:c --bias x.npz:bias --a-scale x.npz:rows -o D.npy --verify"
    assert run(line)["error"] == 0

    def spoil():
        np.load(next(Path().glob(".*.part")), "r+")[place] += 1

    at_call(engine, "verify_file", 1, spoil)
    assert "verification failed" in run(line, 1)


@pytest.mark.parametrize("target", ["D.npy", "x.h5:c"])
def test_an_update_in_place_happens_once_wherever_the_job_ends(at_call, target):
    line = f"A.npy B.npy --c {target} -o {target} --memory-limit 2MiB"
    for moment in range(1, 100):
        np.save("D", OLD)
        with h5py.File("x.h5", "w") as file:
            file["c"] = OLD
        at_call(os, "fsync", moment, lambda: throw(KeyboardInterrupt()))
        if attempt(line)[0] == 0:
            break
        for _ in range(2):
            run(f"{line} --resume")
            with h5py.File("x.h5") as file:
                assert_array_equal(np.load("D.npy") if target == "D.npy" else file["c"], OLD + A @ B)
    assert 8 < moment < 99


def test_a_finished_update_passes_as_verified_only_if_it_was():
    line = f"{JOB} --c D.npy"
    run(line)
    assert "without --verify" in run(f"{line} --resume --verify", 2)
    run(f"{line} --verify")
    assert run(f"{line} --resume --verify")["parts"] == 0
    assert_array_equal(np.load("D.npy"), OLD + 2 * A @ B)


def test_a_job_killed_just_after_the_rename_is_only_tidied_up(monkeypatch):
    np.save("A", A.astype(">f8"))
    with monkeypatch.context() as patch:
        patch.setattr(engine, "_LOADED_BYTES", 0)
        for name in ("_tidy_up", "close"):
            patch.setattr(output.Output, name, lambda self: None)
        run(JOB)
    assert len(hidden_files(Path())) == 2
    assert run(f"{JOB} --resume")["parts"] == 0 and hidden_files(Path()) == []
    assert_array_equal(np.load("D.npy"), A @ B)


def test_an_input_that_changes_during_the_job(at_call):
    at_call(Contiguous, "write", 2, lambda: os.utime("B.npy", (1, 1)))
    assert "B.npy has changed during the job" in run(JOB, 1)
    assert_array_equal(np.load("D.npy"), OLD)
    at_call(Contiguous, "write", 2, lambda: os.remove("B.npy"))
    run(f"{JOB} --resume")
    assert_array_equal(np.load("D.npy"), A @ B)


def test_what_is_added_to_the_output_file_meanwhile_is_not_lost(at_call):
    def add():
        with h5py.File("D.h5", "w") as file:
            file["precious"] = OLD

    at_call(Contiguous, "write", 2, add)
    kept = run(f"{JOB} -o D.h5:d", 1).split()[-1]
    with h5py.File("D.h5") as theirs, h5py.File(kept) as ours:
        assert_array_equal(theirs["precious"], OLD)
        assert_array_equal(ours["d"], A @ B)


@pytest.mark.parametrize("flags", ["", "--resume"])
def test_a_running_job_that_locks_only_its_partial_file_is_left_alone(stop, monkeypatch, flags):
    stop()
    monkeypatch.setattr(lock, "_PATIENCE", 0)
    with next(Path().glob(".*.part")).open("r+b") as partial:
        fcntl.flock(partial, fcntl.LOCK_EX)
        assert "another job is writing" in run(f"{JOB} {flags}", 2)
    assert run(f"{JOB} --resume")["resumed"]


def test_a_link_and_the_permissions_survive():
    os.chmod("D.npy", 0o640)
    os.symlink("D.npy", "link.npy")
    run(f"{JOB} -o link.npy")
    assert os.path.islink("link.npy") and os.stat("D.npy").st_mode & 0o777 == 0o640
    assert_array_equal(np.load("D.npy"), A @ B)


def test_a_part_beyond_the_memory_limit_goes_through_a_scratch_file(monkeypatch):
    maps, memmap = [], np.memmap
    monkeypatch.setattr(file_product, "economic_part", lambda result, *_: result)
    monkeypatch.setattr(np, "memmap", lambda *given, **more: maps.append(more["shape"]) or memmap(*given, **more))
    run(JOB)
    assert maps == [OLD.nbytes] and (np.load("D.npy") == A @ B).all()


@pytest.mark.parametrize("style", ["lines", "bar", "none"])
def test_progress(monkeypatch, capfd, style):
    now = [0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    meter = progress.Progress(style, "multiplying", 100, 20)
    for now[0], done in ((0.5, 21), (900, 30), (900.01, 31), (7200, 100)):
        meter.show(done)
    meter.close()
    figures = [" 30%, 0:15:00 elapsed, 1:45:00 left", "100%, 2:00:00 elapsed, 0:00:00 left"]
    shown = capfd.readouterr().err
    if style == "bar":
        assert [bar.partition("] ")[2] for bar in shown.split("\r")[1:]] == [
            f"{figures[0]}\x1b[K",
            f"{figures[1]}\x1b[K\n",
        ]
    else:
        assert shown.splitlines() == [f"distgemm: multiplying: {each}" for each in figures if style == "lines"]


def test_parts_tile_a_result_however_often_it_is_cut_anew():
    random = np.random.default_rng(0)
    for _ in range(200):
        shape = tuple(random.integers(1, 9, random.integers(2, 5)).tolist())
        written, unfinished = np.zeros(shape, int), [((0,) * len(shape), shape)]
        while unfinished:
            for part, unfinished in parts_of(unfinished, tuple(random.integers(1, 6, len(shape)).tolist())):  # noqa: B020
                written[slices(*part)] += 1
                assert elements_in(unfinished) == (written == 0).sum()
                if random.random() < 0.2:
                    break
        assert (written == 1).all()


def test_inputs_on_disk_are_read_no_more_often_than_memory_forces():
    n, room = 1 << 17, 1 << 31
    files = [Footprint((n, n), axes, 8, False) for axes in ((0, None), (None, 1), (0, 1))]
    rows, columns = economic_part((n, n), files, JobRates(10, 1e9, 1 << 14), lambda part: 8 * prod(part), room)
    assert 8 * rows * columns == room and n / rows + n / columns == 2 * n / (room / 8) ** 0.5
    assert (
        prod(economic_part((n, n), files, JobRates(1e5, 1e10, 1 << 10), lambda part: 8 * prod(part), room)) * 8
        < room / 16
    )


def test_reproducible_parts_never_change():
    cases = [((99, 99), 5), ((9000, 9000), 100), ((10**5,) * 2, 8192), ((10**6,) * 2, 10**6), ((10**7, 8), 8)]
    cases += [((8, 10**7), 0), ((7, 5000, 64, 64), 64)]
    due = [(99, 99), (2048, 2048), (16384, 16384), (32768, 32768), (524288, 8), (8, 524288), (1, 1024, 64, 64)]
    assert [reproducible_part(*case) for case in cases] == due


def test_a_log_on_a_full_disk_does_not_end_the_job(stop, monkeypatch):
    stop()
    with monkeypatch.context() as patch:
        patch.setattr(progress, "sys", Mock(**{"stderr.write.side_effect": OSError(errno.ENOSPC, "")}))
        assert run(f"{JOB} --resume --progress none")["resumed"]
    assert_array_equal(np.load("D.npy"), A @ B)
