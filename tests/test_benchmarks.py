"""The benchmark harness records what it should. Nothing here asserts on speed."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The harness reads /proc.")

ROOT = Path(__file__).parent.parent


def run(work: Path, arguments: str) -> subprocess.CompletedProcess:
    options = ["--graphs", "tiny", "--work", work, "--rounds", "2", "--warmup", "1"]
    command = [sys.executable, "-m", "benchmarks", *arguments.split(), *options]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("work")


def test_every_suite_is_recorded(work):
    finished = run(work, "product epoch scaling --only 16,64,gcn,user-model,dgl")
    assert finished.returncode == 0, finished.stderr
    assert "| tiny | gcn | two-workers |" in finished.stdout
    text = (work / "results.json").read_text()
    assert str(work) not in text
    assert sys.prefix not in text
    record = json.loads(text)
    assert record["graphs"]["tiny"]["nodes"] == 2000
    assert record["machine"]["cores"] >= 1

    product, epoch, scaling = record["suites"].values()
    for row in (*product["rows"], *epoch["rows"], *scaling["rows"]):
        for result in row["results"].values():
            assert len(result["seconds"]) == 2
            assert 0 < result["q1"] <= result["median"] <= result["q3"]
            assert result["peak_bytes"] > 0
            assert result["prepare_seconds"] > 0
            assert "torch" in result["versions"]

    checksums = [[r["checksum"] for r in row["results"].values()] for row in product["rows"]]
    narrow, wide = checksums[0][0], checksums[1][0]
    assert checksums == [[narrow] * 3, [wide] * 3]
    assert narrow != wide
    assert [r["baseline"] for r in product["geometric_means"]] == ["embedding-bag", "torch-csr"]

    assert list(epoch["rows"][0]["results"]) == ["user-model"]  # Scaling runs the built-in one.
    assert list(epoch["skipped"]) == ["dgl"]

    two, one = scaling["rows"][0]["results"].values()
    assert (two["workers"], two["threads"], one["workers"], one["threads"]) == (2, 1, 1, 1)
    assert two["losses"] == pytest.approx(one["losses"], rel=1e-3)
    speedup = scaling["geometric_means"][0]["speedup"]
    assert speedup == pytest.approx(one["median"] / two["median"])


def test_a_dead_contender_is_named_with_its_cause(work, monkeypatch, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('a broken installation')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    finished = run(work, "product --only embedding-bag")
    assert finished.returncode == 1
    assert "Contender 'embedding-bag' died" in finished.stderr
    assert "a broken installation" in finished.stderr
