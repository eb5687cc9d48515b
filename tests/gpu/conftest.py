import pytest
import standin
from cli.conftest import halograph  # noqa: F401
from jobs import build_graph


@pytest.fixture
def card(device):
    """For a test that needs a GPU, or the stand-in."""
    if device == "cpu":
        pytest.skip("needs --device cuda or --device stand-in")


@pytest.fixture
def machine():
    """The stand-in's counts and contexts, for a test that needs them."""
    if not standin.is_installed():
        pytest.skip("needs --device stand-in")
    return standin.streams.machine


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return build_graph(tmp_path_factory.mktemp("gpu") / "store").path
