import pytest

from halograph.runtime import cgroups, host_memory

V2 = {"a/b/memory.max": "max", "a/memory.max": "900", "a/memory.stat": "anon 200\nanon_thp 50"}
V1 = {
    "memory/a/memory.limit_in_bytes": str(2**63 - 4096),
    "memory/memory.limit_in_bytes": "900",
    "memory/memory.stat": "rss 1\ntotal_rss 300",
}


@pytest.mark.parametrize(
    ("own", "files", "expected"),
    [
        ("0::/a/b", V2, 700),
        ("0::/a/b", V2 | {"a/b/memory.max": "800", "a/b/memory.stat": "anon 150"}, 650),
        ("0::/a/b", V2 | {"a/memory.stat": "anon 200\nfile 600\nshmem 400"}, 300),
        ("4:memory:/a", V1, 600),
        ("4:memory:/a", V1 | {"memory/memory.stat": "shmem 1\ntotal_rss 3\ntotal_shmem 7"}, 890),
    ],
)
def test_free_memory_follows_the_tightest_ancestor(tmp_path, monkeypatch, own, files, expected):
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "OWN", tmp_path / "own")
    monkeypatch.setattr(cgroups, "_memory_limits", cgroups._memory_limits.__wrapped__)
    assert host_memory.free_host_bytes() == expected
