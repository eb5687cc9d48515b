"""Object stores, by an S3 server on this machine. Nothing here reaches another."""

import os

import deltalake
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from moto.server import ThreadedMotoServer
from pyarrow import fs
from store.contents import edge_values, edges_by_id, node_values

import halograph as hg
from halograph import HalographError
from halograph.importing.readers import remote


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bucket")
    edges = pa.table({"src": [1, 2], "dst": [2, 3], "rel": ["a", "b"]})
    pq.write_to_dataset(edges, folder / "edges", partition_cols=["rel"])
    (folder / "nodes.csv").write_text("id,y\n1,p\n2,q\n3,p\n")
    (folder / "ragged.csv").write_text("1,2\n2,3\n4\n")
    deltalake.write_deltalake(folder / "delta", edges)
    deltalake.DeltaTable(folder / "delta").delete("src = 1")

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ENDPOINT_URL", endpoint)
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_ACCESS_KEY_ID", "test")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        s3 = fs.S3FileSystem(
            endpoint_override=endpoint, region="us-east-1", allow_bucket_creation=True
        )
        s3.create_dir("lake")
        fs.copy_files(str(folder), "lake", destination_filesystem=s3, use_threads=False)
        yield folder
    server.stop()


@pytest.mark.parametrize("edges", ["s3://lake/edges/", "s3a://lake/edges/*/*.parquet"])
def test_folders_patterns_and_objects(bucket, tmp_path, edges):
    graph = hg.build(tmp_path / "g", edges, nodes="s3://lake/nodes.csv", label="y", edge_type="rel")
    assert (edges_by_id(graph), edge_values(graph, "edge_type")) == ([(1, 2), (2, 3)], [0, 1])
    assert node_values(graph, "y") == [0, 1, 0]
    assert [path.name for path in tmp_path.iterdir()] == ["g"]


def test_a_delta_table_is_read_by_its_log(bucket, tmp_path):
    assert edges_by_id(hg.build(tmp_path / "g", "s3://lake/delta")) == [(2, 3)]


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("s3://lake/ragged.csv", "^s3://lake/ragged.csv, line 3"),
        ("s3://lake/absent", "^s3://lake/absent does not exist"),
        ("s3://absent/edges", "^s3://absent/edges does not exist"),
        ("s3://lake/delta/*.parquet", "^s3://lake/delta is a Delta table"),
        ("hdfs://127.0.0.1/edges", "Copy it to a disk"),
    ],
)
def test_messages_name_the_address(bucket, tmp_path, address, message):
    with pytest.raises(HalographError, match=message):
        hg.build(tmp_path / "g", address)
    assert not [*tmp_path.iterdir()]


def test_googles_addresses_go_to_arrow(bucket, tmp_path, monkeypatch):
    asked = []

    def open_bucket(uri):
        asked.append(uri)
        return fs.SubTreeFileSystem(str(bucket.parent), fs.LocalFileSystem()), bucket.name

    monkeypatch.setattr(remote, "_open_bucket", open_bucket)
    assert edges_by_id(hg.build(tmp_path / "g", "gs://lake/edges")) == [(1, 2), (2, 3)]
    assert asked == ["gs://lake?retry_limit_seconds=15"]
