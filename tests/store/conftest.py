import pytest
from support.versions import Versions


@pytest.fixture
def versions(location):
    """A dataset at version 1, on each back end."""
    return Versions(location).init()


@pytest.fixture
def local(tmp_path):
    return Versions(str(tmp_path / "store")).init()
