"""A machine often has the keys of only some roles. They must never be overwritten."""

import shutil

import pytest

from cellfed.cli.node_commands import make_keys
from cellfed_core.errors import CellfedError
from cellfed_core.security.keys import Keys, generate_keys


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_keys_are_private_and_generated_once(tmp_path):
    make_keys(tmp_path)
    first = read_files(tmp_path)
    make_keys(tmp_path)
    assert read_files(tmp_path) == first
    assert {path.stat().st_mode & 0o777 for path in first} == {0o600}


def test_existing_role_keys_are_retained_when_another_role_is_requested(tmp_path, monkeypatch):
    generate_keys(tmp_path / "all")
    shutil.copytree(tmp_path / "all/subnode", tmp_path / "mine/subnode")
    before = read_files(tmp_path)
    monkeypatch.setenv("CELLFED_KEYS", str(tmp_path / "mine"))

    with pytest.raises(CellfedError, match="the central keys are missing"):
        Keys("central")
    with pytest.raises(CellfedError, match="none for central, manager, redis"):
        make_keys()
    assert read_files(tmp_path) == before
    assert Keys("subnode")["join_token"] == Keys("central", tmp_path / "all")["join_token"]
