"""One subnode's rows reach the other subnodes and the global model's file only through the accounted sums."""

import itertools
import os

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors import safe_open
from torch import nn

import cellfed
from cellfed.api.entry_points import UserInputs, prepare_inputs
from cellfed.runtime.preflight.scenario_checks import check_scenario
from cellfed_core.config.schema.data import IsolatedData
from cellfed_core.coordination.loop import RoundLoop
from cellfed_core.privacy import secure_random
from cellfed_core.protocol import pb
from cellfed_core.storage.model_files import read_model_spec
from subnode.client import node
from subnode.client.node import Subnode
from tests.central_node.privacy.runs import MASKED, zero_subnode_terms

# Below `leaks.MIN_ROWS`, so that a jointly chosen split would follow one subnode with more rows.
SUBNODES, ROW_COUNT = "abcd", 24
SETTINGS = {"privacy.epsilon": 400, "rounds": 2, "training.iterations": 2, "tests.every": 1}
TABLE_SCENARIOS = {
    "regression": {"targets": ["y"], "features": ["u", "v"]},
    "categories": {"targets": ["y"], "features": ["u", "v", "fault"], "categories": ["fault"]},
    "labels": {"task": "classification", "targets": ["label"], "features": ["u", "v"]},
    "position": {"task": "position", "targets": ["lat", "lon"], "features": ["u", "v"]},
    "groups": {"targets": ["y"], "features": ["u", "v"], "keep_together": ["site"]},
    "split_by": {"targets": ["y"], "features": ["u", "v"], "split_by": "part"},
    "windows": {"targets": ["y"], "features": ["u"], "order_by": "time", "window": 3},
}


@pytest.fixture
def observe_run(monkeypatch):
    """Return a function that simulates with zero noise and zero terms from `changed`, which fixes every noisy sum.

    It returns the messages of the other subnodes and the global model's file.
    """
    handle = Subnode._handle_message
    monkeypatch.setattr(secure_random, "draw_normal", np.zeros)

    def observe_simulation(changed_id, scenario, settings=None, **arguments):
        messages = {}

        async def record_message(self, connection, message):
            await handle(self, connection, message)
            body = message.body
            content = (
                body.settings_json
                if isinstance(body, pb.ResourceConfiguration)
                else body.SerializeToString(deterministic=True)
            )
            messages.setdefault(self.id, []).append((type(body).__name__, content, bytes(message.payload)))

        monkeypatch.setattr(Subnode, "_handle_message", record_message)
        with monkeypatch.context() as patch:
            zero_subnode_terms(patch, changed_id)
            result = cellfed.simulate(scenario, set=SETTINGS | (settings or {}), **arguments)
        del messages[changed_id]
        assert len(messages) == len(SUBNODES) - 1 and result.summary["rounds"] == 2
        with safe_open(result.directory.get_model_path(), "np") as file:
            return messages, file.metadata(), {name: file.get_tensor(name).tobytes() for name in file.keys()}  # noqa: SIM118

    return observe_simulation


def make_table(rng, row_count=ROW_COUNT):
    u, v, y = rng.normal(size=(3, row_count))
    columns = {"u": u, "v": v, "y": u + 0.1 * y, "lat": 51 + u / 100, "lon": 9 + v / 100, "fault": ""}
    columns |= {"label": np.where(u > 0, "1.0", "2.0"), "site": rng.integers(8, size=row_count), "part": "train"}
    return pd.DataFrame(columns | {"time": 1.7e9 + rng.permutation(row_count)})


def make_log(rng, _):
    """More rows than all other subnodes, each close to the previous one."""
    table, walk = make_table(rng, 300), np.sin(np.arange(300) / 9)
    return table.assign(u=walk, v=-walk, y=walk, time=np.sort(table.time))


def make_repeats(rng, _):
    table = make_table(rng, 20)
    return table.loc[table.index.repeat(30)]


TABLE_CHANGES = {
    "log": make_log,
    "repeats": make_repeats,
    "row order": lambda rng, table: table.sort_values("y"),
    "few rows": lambda rng, table: table.sort_values("time")[:8],
    "units": lambda rng, table: table.assign(u=table.u * 1e3 + 7, v=0.0, y=table.y - 50),
    "category": lambda rng, table: table.assign(fault=rng.choice(["jammed", ""], len(table))),
    "class": lambda rng, table: table.assign(label=rng.choice(["1.0", "2.5"], len(table))),
    "groups": lambda rng, table: table.assign(site=rng.choice(["0", "3", "7", "roof"], len(table))),
    "given parts": lambda rng, table: table.assign(part=rng.choice(["train", "val", "test"], len(table))),
    "decimal comma": lambda rng, table: make_table(rng, 300).map(lambda cell: str(cell).replace(".", ",")),
    "no fix": lambda rng, table: table.assign(lat=np.r_[0, table.lat[1:]], lon=np.r_[0, table.lon[1:]]),
    "text": lambda rng, table: table.assign(v="low"),
    "gaps": lambda rng, table: table.assign(v=np.nan),
}
EXPECTED_REJECTIONS = {
    ("position", "no fix"): "data.coordinates",
    **{(name, "text"): "data.categories" for name in TABLE_SCENARIOS if name != "windows"},
}
QUICK_CASES = [
    ("regression", "log"),
    ("categories", "category"),
    ("position", "no fix"),
]


def write_tables(tables, path):
    """One file with interleaved subnodes or, if `path` has no suffix, one file for each subnode."""
    if path.suffix:
        rows = pd.concat(table.assign(ue=name).reset_index(drop=True) for name, table in tables.items())
        rows.sort_index(kind="stable").to_csv(path, index=False)
        return
    path.mkdir(exist_ok=True)
    for name, table in tables.items():
        table.to_csv(path / f"{name}.csv", index=False)


@pytest.mark.parametrize(
    ("seed", "scenario_name", "change"),
    [
        pytest.param(seed, *case, marks=() if case in QUICK_CASES else pytest.mark.thorough)
        for seed, case in enumerate(itertools.product(TABLE_SCENARIOS, TABLE_CHANGES))
    ],
)
def test_changed_table_rows_do_not_reach_other_subnodes(tmp_path, observe_run, seed, scenario_name, change):
    rng = np.random.default_rng(seed)
    tables, changed_id = {name: make_table(rng) for name in SUBNODES}, str(rng.choice(["a", "c"]))
    path = tmp_path / ("rows.csv" if (scenario_name, change) in QUICK_CASES or seed % 4 != 3 else "rows")
    data = {"path": str(path), "subnode_by": "ue", "missing": {"fill": 0}, "scaling": "pooled"}
    scenario = {"data": data | TABLE_SCENARIOS[scenario_name], "model": {"structure": "mlp", "hidden": [4]}}
    write_tables(tables, path)
    expected = observe_run(changed_id, scenario)
    write_tables(tables | {changed_id: TABLE_CHANGES[change](rng, tables[changed_id])}, path)
    if setting := EXPECTED_REJECTIONS.get((scenario_name, change)):
        with pytest.raises(cellfed.CellfedError, match=setting):
            observe_run(changed_id, scenario)
    else:
        assert observe_run(changed_id, scenario) == expected


class DataInitializedLinear(nn.LazyLinear):
    """Takes its initial bias from the first batch."""

    def initialize_parameters(self, features):
        super().initialize_parameters(features)
        with torch.no_grad():
            self.bias.fill_(features.mean())


class SequenceMean(nn.Linear):
    def forward(self, features):
        return super().forward(features.mean(1))


def pad_batch(rows):
    features, targets = zip(*rows, strict=True)
    return nn.utils.rnn.pad_sequence(features, batch_first=True), torch.stack(targets)


def make_arrays(rng, row_count=ROW_COUNT):
    features = rng.normal(size=(row_count, 2)).astype("float32")
    return features, features[:, :1] + 1


def make_sequences(rng, length):
    return [(torch.tensor(rng.normal(size=(length, 2))).float(), torch.ones(1)) for _ in range(ROW_COUNT)]


def make_array_log(rng):
    walk = np.sin(np.arange(300, dtype="float32") / 9)[:, None]
    return np.c_[walk, -walk], walk


ARRAY_CASES = {
    "log": (make_arrays, make_array_log, {}),
    "attach": (
        make_arrays,
        make_array_log,
        {"settings": {"events": [{"round": 2, "action": "attach", "subnode": "c"}]}},
    ),
    "unlisted class": (
        lambda rng: (make_arrays(rng)[0], rng.choice(["in", "out"], ROW_COUNT)),
        lambda rng: (make_arrays(rng)[0], np.full(ROW_COUNT, "roof")),
        {"settings": {"privacy.classes": ["in", "out"]}},
    ),
    "lazy layer": (make_arrays, lambda rng: make_arrays(rng, 3), {"model": lambda: DataInitializedLinear(1)}),
    "padded length": (
        lambda rng: make_sequences(rng, 3),
        lambda rng: make_sequences(rng, 7),
        {"model": lambda: SequenceMean(2, 1), "collate": pad_batch},
    ),
}


@pytest.mark.parametrize(
    ("case", "changed_id"),
    [
        pytest.param(*case, marks=() if case == ("lazy layer", "a") else pytest.mark.thorough)
        for case in itertools.product(ARRAY_CASES, "ac")
    ],
)
def test_changed_arrays_do_not_reach_other_subnodes(observe_run, case, changed_id):
    rng, (make_rows, make_changed_rows, arguments) = np.random.default_rng(0), ARRAY_CASES[case]
    data = {name: make_rows(rng) for name in SUBNODES}
    expected = observe_run(changed_id, None, data=data, **arguments)
    assert observe_run(changed_id, None, data=data | {changed_id: make_changed_rows(rng)}, **arguments) == expected


@pytest.mark.parametrize(
    ("features", "targets", "message"),
    [
        (np.ones((4, 2), int), np.eye(2, dtype=int)[[0, 1, 0, 1]] * 3, "data.task"),
        (np.ones((4, 2)), np.eye(2, dtype=int)[[0, 1, 0, 1]], "same dtypes"),
    ],
)
def test_arrays_that_would_change_the_task_or_the_dtype_are_rejected(features, targets, message):
    data = dict.fromkeys("ab", (np.ones((4, 2), int), np.eye(2, dtype=int)[[0, 1, 0, 1]]))
    inputs = UserInputs(data=data | {"c": (features, targets)})
    prepare_inputs(None, inputs, {})
    with pytest.raises(cellfed.CellfedError, match=message):
        prepare_inputs(None, inputs, SETTINGS)


def test_one_large_integer_does_not_turn_all_tables_into_collections():
    data = {name: (np.full((4, 2), value), np.ones(4)) for name, value in zip("abc", (1, 2, 2**60), strict=True)}
    with pytest.raises(cellfed.CellfedError, match="subnode 'c' give large integers"):
        prepare_inputs(None, UserInputs(data=data), SETTINGS)


@pytest.mark.parametrize("suffix", [".csv", ".npz"])
def test_each_subnode_keeps_its_rows_and_an_error_names_the_original_row(tmp_path, suffix):
    def check_table(values, **settings):
        columns, path = {"ue": np.tile(["b", "a"], 4), "u": values, "y": -np.arange(8.0)}, tmp_path / f"rows{suffix}"
        np.savez(path, **columns) if suffix == ".npz" else pd.DataFrame(columns).to_csv(path, index=False)
        data = {"path": str(path), "subnode_by": "ue", "targets": ["y"], "test_share": 0, "validation_share": 0}
        return check_scenario(prepare_inputs({"data": data}, UserInputs(), SETTINGS | settings)[0], live=False)

    rows = check_table(np.arange(8.0)).source.load("a").training
    assert sorted(rows.features.ravel()) == [1, 3, 5, 7] and (rows.features == -rows.targets).all()
    with pytest.raises(cellfed.CellfedError, match="each row on one subnode only"):
        check_table(np.arange(8.0), events=[{"round": 2, "action": "move", "subnode": "a", "surroundings": "b"}])
    with pytest.raises(cellfed.CellfedError, match="index 5" if suffix == ".npz" else "line 7"):
        check_table(np.where(np.arange(8) == 5, np.nan, 1.0))


def test_masks_reveal_neither_the_count_nor_the_owner_of_a_category(tmp_path, monkeypatch):
    rng, flags, original_method = np.random.default_rng(0), [], node.disclose_profile

    def record_flag(settings, profile):
        flags.append((reported_profile := original_method(settings, profile)).names_withheld)
        return reported_profile

    monkeypatch.setattr(node, "disclose_profile", record_flag)
    tables = {name: make_table(rng).assign(fault="jammed" * (name == "c")) for name in SUBNODES}
    write_tables(tables, tmp_path / "rows.csv")
    data = {"path": str(tmp_path / "rows.csv"), "subnode_by": "ue", "targets": ["y"], "features": ["lat", "fault"]}
    result = cellfed.simulate({"data": data}, set=MASKED | {"rounds": 1})
    scaling = read_model_spec(result.directory.get_model_path()).features
    assert scaling.names == ["lat", "fault == jammed"] and flags == [True] * len(SUBNODES)
    assert np.frombuffer(scaling.centre).tolist() == [pytest.approx(51, abs=0.01), 0]
    assert np.frombuffer(scaling.scale)[1] == 1


@pytest.mark.thorough
def test_run_that_inferred_its_text_columns_resumes_once_they_are_declared(tmp_path, monkeypatch):
    run_round = RoundLoop._run_round

    async def crash_in_round_3(loop):
        if loop.progress.finished_rounds == 2:
            raise RuntimeError("simulated crash")
        await run_round(loop)

    rng = np.random.default_rng(0)
    write_tables({name: make_table(rng).assign(fault="jammed") for name in SUBNODES}, tmp_path / "rows.csv")
    data = {"path": str(tmp_path / "rows.csv"), "subnode_by": "ue", "targets": ["y"], "features": ["u", "fault"]}
    arguments = {"scenario": {"data": data}, "out": tmp_path / "run", "set": SETTINGS | {"rounds": 6}}
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="simulated crash"):
        patch.setattr(IsolatedData, "is_isolated", False)
        patch.setattr("cellfed.runtime.simulator.CHECKPOINT_INTERVAL_S", 0)
        patch.setattr(RoundLoop, "_run_round", crash_in_round_3)
        cellfed.simulate(**arguments)
    assert not (tmp_path / "run/summary.json").exists()
    os.utime(tmp_path / "rows.csv", (0, 0))  # invalidates the cached reading
    with pytest.raises(cellfed.CellfedError, match=r"list it in data\.categories"):
        cellfed.simulate(**arguments, resume=True)
    arguments["set"]["data.categories"] = ["fault"]
    result = cellfed.simulate(**arguments, resume=True)
    assert result.summary["rounds"] > 2 and result.model().feature_names == ["u", "fault == jammed"]
