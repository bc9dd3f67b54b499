"""Names, parameters, flags, JSON keys and variables of earlier releases are all still there, and mean the same."""

import json

import pytest
from releases import FIRST, HERE, RELEASES
from support.jobs import ROOT, python

import distgemm as dg


@pytest.fixture(scope="module")
def today():
    return json.loads(python(HERE / "surface.py").stdout)


def breaks(released, today):
    offers = today["offers"]
    found = [
        f"{name} was {old}, and is {offers.get(name, 'gone')}"
        for name, old in released["offers"].items()
        if offers.get(name) != old
    ]
    for name, old in released["requires"].items():
        found += [f"{name} now requires {each}" for each in today["requires"].get(name, ()) if each not in old]
    return found


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_nothing_is_removed_or_changed(today, release):
    assert breaks(json.loads((release / "surface.json").read_text()), today) == []


def test_only_additions_pass():
    old = json.loads((FIRST / "surface.json").read_text())
    offers, requires, name = old["offers"], old["requires"], "distgemm.matmul"
    assert not breaks(old, {"offers": offers | {f"{name}(new)": "keyword-only"}, "requires": requires | {"new": ["x"]}})
    assert breaks(old, old | {"offers": offers | {f"{name}(alpha=)": "2"}})
    assert breaks(old, old | {"offers": {key: value for key, value in offers.items() if key != name}})
    assert breaks(old, old | {"requires": requires | {name: [*requires[name], "new"]}})


def test_the_variables_of_a_context():
    program = """if True:
        import os, numpy as np, pytest, distgemm as dg
        good = {"BACKEND": "cpu", "TRANSPORT": "mpi", "TIMEOUT": "2.5", "MEMORY_LIMIT": "1KiB"}
        os.environ.update({f"DISTGEMM_{name}": value for name, value in good.items()})
        with dg.Context() as context, pytest.raises(dg.MemoryLimitError):
            assert (context.backend, context.transport) == ("cpu", "mpi")
            os.environ["DISTGEMM_MEMORY_LIMIT"] = "1GiB"  # too late for this context
            dg.matmul(*np.ones((2, 2000, 2000), np.float16), comm=context)
        for name, value in good.items():
            os.environ[f"DISTGEMM_{name}"] = "nonsense"
            with pytest.raises(dg.ArgumentError, match=f"DISTGEMM_{name}"):
                dg.Context()
            os.environ[f"DISTGEMM_{name}"] = value
        print("done")
    """
    assert python("-c", program).stdout == "done\n"


@pytest.mark.parametrize(
    ("folder", "pattern", "variables"),
    [
        ("distgemm", "*.py", ["DISTGEMM_QUDA_STRUCT_SIZE", "DISTGEMM_QUDA_STRIDE_UNIT"]),
        ("distgemm", "*.[ch]", ["DISTGEMM_SCALAPACK_FORWARD_BELOW", "DISTGEMM_SCALAPACK_LOG"]),
        ("distgemm", "*.py", ['"CC"', '"FC"', '"CFLAGS"', '"FFLAGS"', '"LDFLAGS"']),
        ("slurm", "*.sbatch", ["DISTGEMM_SLURM"]),
    ],
)
def test_the_variables_that_need_a_host_program_or_a_cluster_keep_their_names(folder, pattern, variables):
    """tests/native and tests/cluster show what they do."""
    source = "".join(path.read_text() for path in (ROOT / folder).rglob(pattern))
    assert [name for name in variables if name not in source] == []


def test_the_changelog_has_this_version():
    assert f"\n## {dg.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()
