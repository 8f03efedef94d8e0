"""Public data sets, downloaded from a server that the test starts, and measured data read from disk."""

import gzip
import hashlib
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest

from cellfed.scenarios import load_scenario
from cellfed_core.config.schema.data import Data
from cellfed_core.data.datasets import public
from cellfed_core.data.sources import load_private_shard, open_source
from cellfed_core.errors import CellfedError
from tests.requirements import get_measured_data_path, skip_unless

FASHION_MNIST_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
SCANS_CSV = b"WAP001,LONGITUDE,LATITUDE,FLOOR,PHONEID\n100,1,2,0,7\n"


@pytest.fixture
def mirror_url(tmp_path, monkeypatch):
    """Serve `tmp_path` over HTTP and yield its URL. The download cache is also under `tmp_path`."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def write_mirror_archive(directory, content):
    with zipfile.ZipFile(directory / "ujiindoorloc.zip", "w") as archive:
        archive.writestr("UJIndoorLoc/trainingData.csv", content)


def open_built_in_source(name, **data):
    return open_source(load_scenario(name, {f"data.{key}": value for key, value in data.items()}).data, seed=0)


def load_shards(source):
    return [source.load(name) for name in source.list_shard_ids()]


def count_rows(shard):
    return len(shard.training) + len(shard.validation) + len(shard.test)


def test_download_is_cached_and_fetched_again_if_corrupted(mirror_url, tmp_path, monkeypatch):
    monkeypatch.setattr(public, "UJI_SHA256", hashlib.sha256(SCANS_CSV).hexdigest())
    settings = Data(mirror=mirror_url)
    write_mirror_archive(tmp_path, SCANS_CSV)
    public.resolve_ujiindoorloc_file(settings).write_bytes(b"damaged")
    assert public.resolve_ujiindoorloc_file(settings).read_bytes() == SCANS_CSV
    (tmp_path / "ujiindoorloc.zip").unlink()
    assert open_built_in_source("ujiindoorloc", mirror=mirror_url).load("7").training.features.tolist() == [[-105]]


def test_download_with_a_wrong_checksum_is_rejected_and_not_cached(mirror_url, tmp_path):
    write_mirror_archive(tmp_path, SCANS_CSV)
    with pytest.raises(CellfedError, match="does not match the checksum"):
        open_built_in_source("ujiindoorloc", mirror=mirror_url)
    assert not list((tmp_path / "cache").rglob("*.csv"))


def test_failed_download_error_suggests_data_path(mirror_url):
    with pytest.raises(CellfedError, match=r"could not be downloaded.*set data\.path"):
        open_built_in_source("fashion-mnist", mirror=mirror_url)


def test_ujiindoorloc_matches_its_checksum_and_leaks_no_position(mirror_url, tmp_path):
    write_mirror_archive(
        tmp_path, gzip.decompress(get_measured_data_path("ujiindoorloc/trainingData.csv.gz").read_bytes())
    )
    phone_shards = load_shards(
        open_built_in_source("ujiindoorloc", mirror=mirror_url, targets=["LONGITUDE", "LATITUDE", "FLOOR"])
    )
    sizes = list(map(count_rows, phone_shards))
    assert (len(sizes), sum(sizes), min(sizes), max(sizes)) == (16, 19_937, 192, 4835)
    assert all(shard.test.features.shape[1] == 520 and shard.test.features.max() <= 0 for shard in phone_shards)
    training_positions = {tuple(position) for shard in phone_shards for position in shard.training.targets}
    assert training_positions.isdisjoint(tuple(position) for shard in phone_shards for position in shard.test.targets)


def test_ujiindoorloc_validation_file_loads_as_a_private_file():
    path = get_measured_data_path("ujiindoorloc/validationData.csv.gz")
    name, shard = load_private_shard(load_scenario("ujiindoorloc").data, 0, path, None)
    assert (name, count_rows(shard), len(shard.feature_names)) == ("validationData", 1111, 520)


def test_uwb_impulse_responses_give_a_subnode_per_anchor():
    columns = {"features": ["cir"], "targets": ["label"], "subnode_by": "anchor", "keep_together": ["file_id"]}
    settings = Data(path=str(get_measured_data_path("uwb-warsaw/cir_windows.npz")), task="classification", **columns)
    anchor_shards = load_shards(open_source(settings, seed=0))
    assert (len(anchor_shards), sum(map(count_rows, anchor_shards))) == (8, 10_864)
    assert {shard.training.features.shape[1:] for shard in anchor_shards} == {(152, 2)}


def test_fashion_mnist_matches_its_checksums_and_partitions_all_images(mirror_url, tmp_path):
    skip_unless(FASHION_MNIST_DIRECTORY.is_dir(), "install Debian's dataset-fashion-mnist")
    (tmp_path / "fashion").symlink_to(FASHION_MNIST_DIRECTORY)
    subnodes = load_shards(open_built_in_source("fashion-mnist", mirror=f"{mirror_url}/fashion"))
    labels = np.concatenate(
        [rows.targets for shard in subnodes for rows in (shard.training, shard.validation, shard.test)]
    )
    assert (len(subnodes), np.unique(labels, return_counts=True)[1].tolist()) == (20, [7000] * 10)
    assert sum(len(shard.test) for shard in subnodes) == pytest.approx(17_500, abs=20)
