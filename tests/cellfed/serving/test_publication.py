"""Publishing versions together with the other features."""

import numpy as np
import pytest

import cellfed
from cellfed_core.coordination.versions import VersionPublisher
from tests.cellfed.serving.servers import write_scenario
from tests.cluster import read_model_bytes

FEATURES = {
    "cells": {"federation.central_nodes": 2, "federation.method": "ditto"},
    "buffered": {"federation.timing": "buffered", "federation.buffer": 2, "federation.method": "fedavg"},
    "kept-layers": {"federation.method": "fedper", "selection.policy": "random", "selection.fraction": 0.5},
    "private": {"privacy.secure_aggregation": True, "federation.method": "ditto"},
}


@pytest.mark.thorough
@pytest.mark.parametrize("feature", FEATURES)
def test_publishing_changes_no_model_and_no_charge(tmp_path, monkeypatch, feature):
    scenario, results = write_scenario(tmp_path), []
    for is_due in (False, True):
        monkeypatch.setattr(VersionPublisher, "_is_due", lambda _, is_due=is_due: is_due)
        results.append(cellfed.simulate(scenario, set=FEATURES[feature] | {"rounds": 6}, out=tmp_path / str(is_due)))
    silent, published = results
    assert [row["version"] for row in published.list_versions()] == [1, 2, 3, 4, 5, 6]
    assert read_model_bytes(silent.directory.path) == read_model_bytes(published.directory.path)
    assert all(silent.summary[key] == published.summary[key] for key in ("totals", "emulated_s", "metric"))
    assert len(list(silent.trace())) == len(list(published.trace()))
    rows = np.eye(4)
    earlier, final = (published.model("a", version=version).predict(rows) for version in (4, 6))
    assert np.array_equal(final, silent.model("a").predict(rows)) and not np.array_equal(earlier, final)
