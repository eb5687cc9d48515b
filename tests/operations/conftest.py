import pytest
from cli.conftest import halograph  # noqa: F401
from jobs import build_graph


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return build_graph(tmp_path_factory.mktemp("operations") / "store").path
