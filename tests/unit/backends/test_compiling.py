"""Who compiles a kernel, and when: the kernel cache's lock, and the thread that compiles exact shapes."""

import errno
import fcntl
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from distgemm.backends.cuda.jit import background, kernel_cache
from distgemm.backends.cuda.jit.sources import Design, Source

HOLD = "import fcntl, sys; file = open(sys.argv[1], 'w'); fcntl.flock(file, fcntl.LOCK_EX); print(flush=True); input()"


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture
def holder():
    """Another process, which holds the lock of "key"."""
    path = kernel_cache._path("key").with_suffix(".lock")
    path.parent.mkdir(parents=True)
    command = [sys.executable, "-S", "-c", HOLD, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process
        process.kill()


def compilations_among(count):
    """How many of `count` threads compile. Each opens the lock for itself, as a process does."""
    compilations = []

    def compile_():
        compilations.append(1)
        time.sleep(0.05)
        return b"binary"

    with ThreadPoolExecutor(count) as pool:
        assert set(pool.map(lambda _: kernel_cache.load_or_compile("key", compile_), range(count))) == {b"binary"}
    return len(compilations)


def test_one_of_eight_compiles(tmp_path):
    assert compilations_among(8) == 1
    assert [path.suffix for path in tmp_path.rglob("*.*")] == [".bin"]


def test_one_takes_over_from_a_holder_that_dies(holder):
    threading.Timer(0.1, holder.kill).start()
    assert compilations_among(4) == 1
    assert holder.wait(5) == -9


def test_a_holder_that_never_ends_is_passed_over(holder, monkeypatch):
    monkeypatch.setattr(kernel_cache, "_PATIENCE_SECONDS", 0.05)
    assert compilations_among(1) == 1
    assert holder.poll() is None and kernel_cache.load("key") == b"binary"


def test_a_file_system_without_locks(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert (compilations_among(1), compilations_among(1)) == (1, 0)


def test_a_folder_that_cannot_be_written(tmp_path):
    (tmp_path / "distgemm").write_text("not a folder")
    assert compilations_among(3) == 3


def test_a_failed_compilation_frees_the_lock(tmp_path):
    with pytest.raises(ZeroDivisionError):
        kernel_cache.load_or_compile("key", lambda: 1 / 0)
    assert not list(tmp_path.rglob("*.lock"))


def test_shapes_are_compiled_one_at_a_time_and_only_when_used_enough(monkeypatch):
    may_end, threads, design = threading.Event(), [], Design(Source("", "kernel", 1))

    def binary_for(*_):
        threads.append(threading.current_thread())
        may_end.wait(30)
        return b"binary"

    monkeypatch.setattr(background, "binary_for", binary_for)
    rare, first, second = (background.Compilation(lambda: design, 90) for _ in range(3))
    rare.note_use(0.9 * background.REPAID_AFTER_SECONDS)
    for each in (first, first, first, second, second):
        each.note_use(0.6 * background.REPAID_AFTER_SECONDS)
    assert first.result is None
    may_end.set()
    background.wait()
    assert (rare.result, first.result, second.result) == (None, (design, b"binary"), None)
    for each in (first, second):
        each.note_use(0)
    background.wait()
    assert second.result == first.result and len(threads) == 2
    assert not any(thread.daemon or thread.is_alive() for thread in threads)


def test_an_embedded_interpreter_starts_no_thread(monkeypatch):
    monkeypatch.setattr(background, "_IS_EMBEDDED", True)
    monkeypatch.setattr(background, "binary_for", lambda *_: threading.current_thread())
    compilation = background.Compilation(lambda: Design(Source("", "kernel", 1)), 90)
    compilation.note_use(0.1)
    assert compilation.result is None
    compilation.note_use(1)
    assert compilation.result[1] is threading.current_thread()
