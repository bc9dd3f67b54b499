"""What `info` saves, and what it says of cuBLAS."""

import json
import os
import stat

import pytest
from support.jobs import distgemm, facts, python

from distgemm.cluster.cublas_bugs import bugs_of
from distgemm.cluster.machine import CPU_CORES, load_machine, save_machine


def test_a_save_that_fails_halfway_leaves_the_old_file(tmp_path):
    (file := tmp_path / "machine.json").write_text("the old one")
    program = """if True:
        import resource, sys
        from mpi4py import MPI  # which writes files of its own
        from distgemm.cli import main
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        sys.exit(main(["info", "--backend", "cpu", "--transport", "mpi", "--save", sys.argv[1]]))
    """
    assert f"cannot write {file}: File too large" in python("-B", "-c", program, file, status=2).stderr
    assert (os.listdir(tmp_path), file.read_text()) == (["machine.json"], "the old one")


def test_saving_keeps_a_link_a_pipe_and_the_permissions(tmp_path):
    file, link, pipe = tmp_path / "file", tmp_path / "link", tmp_path / "pipe"
    file.touch(0o640)
    link.symlink_to(file)
    save_machine(CPU_CORES, link)
    assert link.is_symlink() and stat.S_IMODE(file.stat().st_mode) == 0o640 and load_machine(file) == CPU_CORES
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        save_machine(CPU_CORES, pipe)
        assert json.load(reader)["name"] == CPU_CORES.name


@pytest.mark.gpu
def test_the_bugs_of_this_card_and_library_are_reported():
    import cupy

    found, text = facts("info"), distgemm("info").stdout
    card = divmod(int(cupy.cuda.Device(0).compute_capability), 10)
    expected = [bug.id for bug in bugs_of(card, int(found["versions"]["cuBLASLt"]))]
    assert [bug["id"] for bug in found["cublas_bugs"]] == expected
    assert all(bug["problem"] in text and bug["remedy"] in text for bug in found["cublas_bugs"])
