"""Public data sets: read from `data.path`, or else downloaded once and checked against a SHA-256."""

import gzip
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellfed_core.config.schema.data import Data
from cellfed_core.data.partition import DataPartition
from cellfed_core.data.partition_source import UNPARTITIONED_ID
from cellfed_core.data.shard import Rows
from cellfed_core.errors import CellfedError

UJI_URL = "https://archive.ics.uci.edu/static/public/310/"
UJI_FILE = "trainingData.csv"
UJI_SHA256 = "45ca0128bd12019c976bb4793e407c979c82995d7a5940ab7288620247905168"
UJI_TEST_FILE = "validationData.csv"
UJI_TEST_SHA256 = "5f90c536648cd657b2c516d20c4e0968d4003279ea6bd5d5d5322d3f1e8905c0"

FASHION_URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
FASHION_SHA256 = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
FASHION_CLASSES = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot")
DOWNLOAD_TIMEOUT_S = 30


def resolve_ujiindoorloc_file(settings: Data) -> Path:
    """Return the UJIIndoorLoc training file, downloading it if `settings.path` is unset.

    Source: Torres-Sospedra et al. 2014, doi:10.24432/C5MS59, CC BY 4.0.
    """
    if settings.path is None:
        return _download_file(settings.mirror or UJI_URL, "ujiindoorloc.zip", UJI_FILE, UJI_SHA256)
    path = Path(settings.path)
    return _find_plain_or_gzip_file(path / UJI_FILE) if path.is_dir() else path


def resolve_ujiindoorloc_test_file(settings: Data) -> Path | None:
    """Resolve `settings.test_path`. The official file name is looked up beside the training file, or downloaded."""
    if settings.test_path is None:
        return None
    if (path := Path(settings.test_path)).is_dir():
        return _find_plain_or_gzip_file(path / UJI_TEST_FILE)
    if path.is_file() or path.name != UJI_TEST_FILE:
        return path
    if settings.path:
        return _find_plain_or_gzip_file(resolve_ujiindoorloc_file(settings).with_name(UJI_TEST_FILE))
    return _download_file(settings.mirror or UJI_URL, "ujiindoorloc.zip", UJI_TEST_FILE, UJI_TEST_SHA256)


def find_ucc_5g_directory(settings: Data) -> Path:
    """Return the `Download` traces under `settings.path`, or that directory itself if it has none.

    Source: the drive tests of Raca, Leahy, Sreenan and Quinlan (MMSys 2020, GPL-3.0).
    """
    if settings.path is None or not (path := Path(settings.path)).is_dir():
        raise CellfedError("unpack the UCC 5G traces (5G-production-dataset.zip), and set data.path to that directory")
    candidates = (path / "Download", path / "5G-production-dataset" / "Download")
    return next((directory for directory in candidates if directory.is_dir()), path)


def load_fashion_mnist(settings: Data) -> dict[str, DataPartition]:
    """Load Fashion-MNIST (Zalando Research, MIT licence) as one partition of its training and test images."""
    paths = [
        _find_plain_or_gzip_file(Path(settings.path) / name)
        if settings.path
        else _download_file(settings.mirror or FASHION_URL, f"{name}.gz", name, sha256)
        for name, sha256 in FASHION_SHA256.items()
    ]
    images = np.concatenate([_read_idx(path, (1, 28, 28)) for path in paths[:2]])
    labels = np.concatenate([_read_idx(path, ()) for path in paths[2:]])
    if len(images) != len(labels) or labels.max(initial=0) >= len(FASHION_CLASSES):
        raise CellfedError(f"the labels in {paths[0].parent} do not belong to its images")
    rows = Rows(images, np.array(FASHION_CLASSES)[labels])
    return {UNPARTITIONED_ID: DataPartition(rows, (), (0,) * 28 * 28, ("garment",))}


def _find_plain_or_gzip_file(path: Path) -> Path:
    for candidate in (path, path.with_name(f"{path.name}.gz")):
        if candidate.is_file():
            return candidate
    raise CellfedError(f"the directory {path.parent} has neither {path.name} nor {path.name}.gz")


def _read_idx(path: Path, row_shape: tuple[int, ...]) -> NDArray[np.uint8]:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        row_count, header_bytes = int.from_bytes(content[4:8], "big"), 4 + 4 * content[3]
        return np.frombuffer(content, np.uint8, offset=header_bytes).reshape(row_count, *row_shape)
    except (ValueError, IndexError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise CellfedError(f"{path} is not a valid idx file: {error}") from None


def _unpack_file(archive: Path, name: str, is_zip: bool) -> bytes:
    if not is_zip:
        return gzip.decompress(archive.read_bytes())
    with zipfile.ZipFile(archive) as members:
        return members.read({Path(member).name: member for member in members.namelist()}[name])


def _download_file(base_url: str, archive: str, name: str, sha256: str) -> Path:
    """Download `archive` and extract `name`. `sha256` covers the extracted file, so a mirror may repack it."""
    import pooch

    def fetch_and_unpack(url: str, output: str, _: Any) -> None:
        pooch.HTTPDownloader(timeout=DOWNLOAD_TIMEOUT_S)(url, output, None)
        Path(output).write_bytes(_unpack_file(Path(output), name, is_zip=archive.endswith(".zip")))

    url, advice = f"{base_url.rstrip('/')}/{archive}", "download it manually and set data.path"
    try:
        return Path(pooch.retrieve(url, sha256, name, pooch.os_cache("cellfed"), downloader=fetch_and_unpack))
    except OSError as error:
        raise CellfedError(f"{url} could not be downloaded ({type(error).__name__}); {advice}") from None
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error):
        raise CellfedError(f"{url} does not match the checksum of {name}; {advice}") from None
