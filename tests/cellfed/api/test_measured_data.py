import csv
import gzip
import subprocess
import zipfile
from collections import defaultdict

import numpy as np
import pytest

import cellfed
from cellfed_core.storage.run_directory import RunDirectory
from tests.cellfed.traces.commands import spawn_cli, wait_for_address
from tests.requirements import get_measured_data_path


def test_ultra_wideband_responses_train_a_cnn_with_a_subnode_per_anchor():
    path = get_measured_data_path("uwb-warsaw/cir_windows.npz")
    data = {"path": str(path), "task": "classification", "features": ["cir"], "targets": ["label"]}
    data |= {"subnode_by": "anchor", "keep_together": ["file_id"]}
    model = {"structure": "cnn", "channels": [4], "hidden": []}
    result = cellfed.simulate({"data": data, "model": model, "rounds": 2, "federation": {"method": "fedavg"}})
    with np.load(path) as rows:
        labels, predicted = rows["label"].astype(str), result.model().predict(rows["cir"])
    assert [row["rounds_selected"] for row in result.subnodes] == [2] * 8
    assert np.mean(predicted == labels) > max(np.unique(labels, return_counts=True)[1]) / len(labels)


@pytest.mark.slow
def test_the_phones_of_ujiindoorlocs_validation_file_attach_with_private_files(tmp_path):
    with gzip.open(get_measured_data_path("ujiindoorloc/validationData.csv.gz"), "rt") as file:
        header, *rows = csv.reader(file)
    phones = defaultdict(list)
    for row in rows:
        phones[f"phone-{row[header.index('PHONEID')]}"].append(row)
    settings = {
        "data.path": get_measured_data_path("ujiindoorloc/trainingData.csv.gz"),
        "rounds": 10**6,
        "model.hidden": [16],
    }
    settings |= {"training.iterations": 2, "federation.min_round_s": 1}
    directory = RunDirectory(tmp_path / "run")
    options = [f"--set={key}={value}" for key, value in settings.items()]

    with spawn_cli("run", "ujiindoorloc", *options, "--out", directory.path, stdout=subprocess.DEVNULL) as run:
        address, trace = wait_for_address(directory, run), cellfed.Result(directory.path).trace
        while not any(trace("Aggregation")):
            _sleep_and_assert_running(run)
        for phone, phone_rows in phones.items():
            with (path := tmp_path / f"{phone}.csv").open("w", newline="") as file:
                csv.writer(file).writerows([header, *phone_rows])
            with spawn_cli("subnode", "--central", address, "--data", path, "--id", phone) as subnode:
                while not any(trace("Aggregation", node=phone)):
                    _sleep_and_assert_running(run, subnode)
    assert len(phones) == 11
    assert [record["source"] for record in trace("LocalModelUpload") if record["step"] == "S1107"] == list(phones)
    assert not any(trace("Rejected"))


@pytest.mark.slow
def test_throughput_is_forecast_15_percent_better_than_by_the_last_value(tmp_path):
    zipfile.ZipFile(get_measured_data_path("ucc-5g/5G-production-dataset.zip")).extractall(tmp_path)
    result = cellfed.simulate("throughput", set={"data.path": str(tmp_path)})
    assert len(result.subnodes) == 21 and result.mean < 0.85 * result.trivial


@pytest.mark.slow
def test_ujiindoorloc_is_scored_on_every_row_of_its_validation_file():
    path = get_measured_data_path("ujiindoorloc/validationData.csv.gz")
    settings = {"data.path": str(path.parent), "data.test_path": "validationData.csv", "rounds": 10}
    result = cellfed.simulate("ujiindoorloc", set=settings)
    assert sum(subnode["test_rows"] for subnode in result.subnodes) == 1111
    assert result.mean == pytest.approx(result.evaluate(path)["metric"]["mean"], rel=1e-4)
    assert result.mean < result.trivial / 4


def _sleep_and_assert_running(*processes):
    with pytest.raises(subprocess.TimeoutExpired):
        processes[0].wait(0.3)
    assert all(process.poll() is None for process in processes)
