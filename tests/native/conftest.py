"""One build of the libraries serves all the tests."""

import pytest
from support.jobs import distgemm
from toolchain import WARNINGS, Installation, missing, need

from distgemm.capi.build import python_files
from distgemm.errors import UnsupportedError


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    need("cc")
    try:
        python_files()
    except UnsupportedError as error:
        missing(str(error))
    prefix, flags = tmp_path_factory.mktemp("prefix"), " ".join(WARNINGS)
    distgemm("build-c", "--prefix", prefix, environment={"CFLAGS": flags})
    return Installation(prefix, tmp_path_factory.mktemp("programs"))
