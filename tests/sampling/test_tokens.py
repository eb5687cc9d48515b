"""A sampler on loopback serves its own account alone."""

import pytest
from jobs import build_graph

import halograph as hg
from halograph.sampling.address import Address
from halograph.sampling.sampler import Sampler
from halograph.sampling.service import Service
from halograph.sampling.tokens import token_for

LOOPBACK = Address.read("127.0.0.1:0")


@pytest.fixture(autouse=True)
def token_file(monkeypatch, tmp_path):
    monkeypatch.delenv("HALOGRAPH_TOKEN", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "mine"))
    return tmp_path / "mine/halograph/token"


def test_another_account_is_refused(monkeypatch, tmp_path, token_file):
    with Service(Sampler(build_graph(tmp_path / "store")._store), LOOPBACK, None) as service:
        options = {"samplers": [str(service.address)], "num_neighbors": [1], "batch_size": 90}
        assert next(iter(hg.NeighborLoader(**options))).batch_size == 90
        assert [path.stat().st_mode & 0o777 for path in token_file.parent.iterdir()] == [0o600]

        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "theirs"))
        with pytest.raises(hg.HalographError, match="needs its token"):
            hg.NeighborLoader(**options)
        monkeypatch.setattr("halograph.sampling.tokens.token_for", lambda _: None)
        with pytest.raises(hg.HalographError, match="needs its token"):
            hg.NeighborLoader(**options)


def test_the_accounts_token_lasts_and_stays_on_the_machine():
    assert token_for(LOOPBACK) == token_for(LOOPBACK)
    assert token_for(Address.read("10.66.0.1:8815")) is None


@pytest.mark.parametrize("spoil", [lambda path: path.chmod(0o644), lambda p: p.write_text("")])
def test_an_open_or_empty_token_is_refused(token_file, spoil):
    token_for(LOOPBACK)
    spoil(token_file)
    with pytest.raises(hg.HalographError, match="damaged, or open to other accounts"):
        token_for(LOOPBACK)
