"""Snapshots of a node's state after each of its last rounds, from which a replayed round starts."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
import safetensors
import safetensors.numpy
import xxhash

from cellfed_core.common.portability import rename_durably, rename_with_retry
from cellfed_core.errors import CellfedError, escape_unprintable
from cellfed_core.protocol.layout import Vector
from cellfed_core.storage.formats import FORMAT_VERSION, validate_format_version

log = logging.getLogger("cellfed")

# The last finished round, one that another node may not have finished, and a fallback in case of corruption.
RETAINED_SNAPSHOT_COUNT = 3
RETAINED_DURABLE_COUNT = 2
# Every snapshot survives a process crash. One per interval is also flushed to disk, to survive a power loss.
FLUSH_INTERVAL_S = 30.0


class Snapshot(NamedTuple):
    """A node's state: JSON-serializable `metadata` and named `arrays`."""

    metadata: dict[str, Any]
    arrays: Mapping[str, Vector]
    format_version: int = FORMAT_VERSION
    """The format of the other fields. The functions in `migrations` convert a loaded snapshot to the current one."""


def select_arrays(arrays: Mapping[str, Vector], prefix: str) -> dict[str, Vector]:
    """Return the `arrays` whose key starts with `prefix`, keyed by the rest of the key."""
    return {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}


class SnapshotStore:
    """The snapshots in `directory`, one safetensors file per round."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._paths_by_round = {int(path.name.split(".")[1]): path for path in directory.glob("round.*.safetensors")}

    def list_rounds(self) -> list[int]:
        """Return the numbers of the rounds that have a snapshot, in ascending order."""
        return sorted(self._paths_by_round)

    def save_snapshot(self, round_number: int, snapshot: Snapshot, durable: bool = False) -> None:
        """Store `snapshot` for `round_number`, and delete later and expired ones. With `durable`, flush it to disk."""
        self.discard_after(round_number - 1)
        path = self._directory / f"round.{round_number}{'.durable' * durable}.safetensors"
        temporary_path = self._directory / "partial"
        metadata_json = orjson.dumps(snapshot.metadata).decode()
        arrays = {name: np.asarray(array, order="C") for name, array in snapshot.arrays.items()}
        checksum = _compute_checksum(metadata_json, arrays)
        header = {"format_version": str(snapshot.format_version), "facts": metadata_json, "checksum": checksum}
        try:
            if not self._paths_by_round:
                self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            safetensors.numpy.save_file(arrays, temporary_path, header)
            (rename_durably if durable else rename_with_retry)(temporary_path, path)
        except (OSError, safetensors.SafetensorError) as error:
            temporary_path.unlink(missing_ok=True)
            raise CellfedError(f"cannot write a checkpoint in {self._directory}: {error}") from None
        self._paths_by_round[round_number] = path
        rounds = self.list_rounds()
        durable_rounds = [
            round_number for round_number in rounds if ".durable" in self._paths_by_round[round_number].name
        ]
        for expired_round in set(rounds[:-RETAINED_SNAPSHOT_COUNT]) - set(durable_rounds[-RETAINED_DURABLE_COUNT:]):
            self._paths_by_round.pop(expired_round).unlink(missing_ok=True)

    def load_snapshot(self, round_number: int) -> Snapshot | None:
        """Return the snapshot of `round_number` in its stored format, or None if it is missing or corrupt (logged)."""
        if round_number not in self._paths_by_round:
            return None
        path = self._paths_by_round[round_number]
        with suppress(safetensors.SafetensorError, KeyError, TypeError, ValueError):
            with safetensors.safe_open(path, "np") as file:
                header = file.metadata()
                validate_format_version(version := int(header["format_version"]), path)
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            has_no_checksum = version == 1 and "checksum" not in header
            if has_no_checksum or header["checksum"] == _compute_checksum(header["facts"], arrays):
                return Snapshot(orjson.loads(header["facts"]), arrays, version)
        _warn_of_corruption(path)
        return None

    def discard_after(self, round_number: int) -> None:
        """Delete the snapshots of all rounds after `round_number`."""
        for later_round in [later_round for later_round in self._paths_by_round if later_round > round_number]:
            self._paths_by_round.pop(later_round).unlink(missing_ok=True)


@lru_cache(maxsize=64)
def _warn_of_corruption(path: Path) -> None:
    log.warning("%s is damaged, and is not used", escape_unprintable(str(path)))


def _compute_checksum(metadata_json: str, arrays: Mapping[str, Vector]) -> str:
    hasher = xxhash.xxh3_64(metadata_json.encode())
    for name, array in sorted(arrays.items()):
        hasher.update(f"{name} {array.dtype.str} {array.shape}".encode())
        hasher.update(array.reshape(-1).view(np.uint8).data)
    return hasher.hexdigest()
