import numpy as np
import pytest

import cellfed
from cellfed_core.config.schema.data import Data
from cellfed_core.data.columns.degrees import compute_distances_m, find_degree_columns
from cellfed_core.data.sources import build_array_source
from cellfed_core.errors import CellfedError
from cellfed_core.models.tasks import tasks
from cellfed_core.protocol.model_specs import has_local_scaling, is_identity
from cellfed_core.storage.model_files import read_model_spec
from subnode.data.profile import build_data_profile
from tests.cellfed.api.federations import PLAIN_SGD_SETTINGS, make_regression_data
from tests.cellfed_core.data.tables import FAST_SETTINGS, load_shards, open_file_source, train_on_file, write_csv


def test_scaling_none_leaves_features_and_targets_unchanged():
    result = cellfed.simulate(
        data=make_regression_data(), set=PLAIN_SGD_SETTINGS | {"rounds": 1, "data.scaling": "none"}
    )
    model_spec = read_model_spec(result.directory.get_model_path())
    assert is_identity(model_spec.features) and is_identity(model_spec.targets)


def test_pooled_scaling_standardizes_over_all_training_rows():
    result = cellfed.simulate(
        data=(data := make_regression_data()), set=PLAIN_SGD_SETTINGS | {"rounds": 1, "data.scaling": "pooled"}
    )
    model_spec = read_model_spec(result.directory.get_model_path())
    for scaling, arrays in zip(
        (model_spec.features, model_spec.targets), zip(*data.values(), strict=True), strict=True
    ):
        assert np.frombuffer(scaling.centre) == pytest.approx(np.concatenate(arrays).mean(axis=0))
        assert np.frombuffer(scaling.scale) == pytest.approx(np.concatenate(arrays).std(axis=0))


@pytest.mark.parametrize("rows_per_subnode", [2, 5, 12])
def test_subnodes_of_a_few_rows_are_scaled(rng, rows_per_subnode):
    distance = rng.uniform(50, 900, 24 * rows_per_subnode)
    write_csv("a.csv", ue=np.arange(len(distance)) % 24, distance=distance, y=80 + 0.03 * distance)
    result = train_on_file("a.csv", {"federation.method": "fedavg"}, subnode_by="ue")
    assert result.mean < 1.5


@pytest.mark.parametrize("count", [1, 2, 9])
def test_small_shard_cannot_be_reconstructed_from_its_profile(rng, count):
    """Many perturbed feature sets produce an identical serialized profile."""

    def serialize_profile(features):
        source = build_array_source({"a": (features, features[:, 0])}, Data(test_share=0, validation_share=0), 0)
        profile = build_data_profile(source.load("a"), tasks["regression"])
        return profile.features.SerializeToString() + profile.targets.SerializeToString()

    features = np.c_[rng.normal(-80, 8, count), np.ones(count)]
    perturbed_sets = [np.c_[features[:, 0] + rng.normal(0, 0.1, count), np.zeros(count)] for _ in range(20)]
    assert sum(serialize_profile(perturbed) == serialize_profile(features) for perturbed in perturbed_sets) > 5


def generate_gps_sites(rng, names, count=200):
    """Return `count` rows per site in `names`. Sites are kilometres apart, and the best beam depends on the device's
    position along a 40 m street.
    """
    street_offsets, centres = rng.uniform(-1, 1, (len(names), count)), rng.uniform(-0.1, 0.1, (2, len(names), 1))
    lat, lon = (
        centre + base_deg + 2e-4 * street_offsets for centre, base_deg in zip(centres, (48.1, 11.6), strict=True)
    )
    return {
        "site": np.repeat(names, count),
        "lat": lat.ravel(),
        "lon": lon.ravel(),
        "y": (2 * street_offsets + 2).astype(int).ravel(),
    }


def test_distant_sites_are_centred_separately_for_training_late_joins_and_prediction(rng):
    write_csv("a.csv", **(rows := generate_gps_sites(rng, list("abcd"))))
    late_join_settings = {"events": [{"round": 10, "subnode": "d", "action": "attach"}]}
    result = train_on_file("a.csv", late_join_settings, task="classification", subnode_by="site")
    assert result.worst > 0.8
    features, labels = np.c_[rows["lat"], rows["lon"]], rows["y"].astype(str)
    assert np.mean(result.model("d").predict(features[600:]) == labels[600:]) > 0.8
    assert np.mean(result.model().predict(features) == labels) > 0.8
    write_csv("new.csv", **generate_gps_sites(rng, ["e", "f"]))
    assert result.evaluate("new.csv")["metric"]["worst"] > 0.8
    with pytest.raises(CellfedError, match="lies at none of the run's sites"):
        result.model().predict([[40.0, 10.0]])


def test_fedavg_fits_distant_sites_with_large_target_offsets(rng):
    rows = generate_gps_sites(rng, list("abc"))
    write_csv("a.csv", **{**rows, "y": rows["y"] + np.repeat([0, 20, 40], 200)})
    result = train_on_file("a.csv", {"federation.method": "fedavg"}, subnode_by="site")
    assert result.mean < result.trivial / 3


@pytest.mark.parametrize("width", [1, 0.05])
def test_subnodes_with_disjoint_input_ranges_use_pooled_scaling(rng, width):
    data = {
        subnode_index: (x := rng.uniform(subnode_index, subnode_index + width, (50, 1)), np.sin(x))
        for subnode_index in range(6)
    }
    result = cellfed.simulate(data=data, set={"rounds": 1})
    assert not has_local_scaling(read_model_spec(result.directory.get_model_path()))


def test_subnode_scaling_standardizes_locally_and_predicts_in_original_units(rng):
    data = {
        name: (gain * (x := rng.normal(size=(200, 1))) + 5, gain * 3 * x + 1000 * gain)
        for name, gain in (("a", 1), ("b", 40))
    }
    result = cellfed.simulate(data=data, set=FAST_SETTINGS | {"data.scaling": "subnode", "federation.method": "fedavg"})
    assert result.model("a").predict([[6.0]]).item() == pytest.approx(1003, abs=0.3)
    assert result.model("b").predict([[45.0]]).item() == pytest.approx(40_120, abs=12)


@pytest.mark.parametrize("separation_deg", [0, 0.3])
def test_degrees_are_projected_and_errors_are_in_metres(rng, separation_deg):
    east, north = rng.uniform(0, 100, (2, 600))
    site = np.arange(600) % 2
    lat, lon = 60 + separation_deg * site + north / 111_195, 25 + east / 55_597
    write_csv("a.csv", ue=site, a=east, b=north, c=site, Longitude=lon, Latitude=lat)
    result = train_on_file("a.csv", {"rounds": 25}, task="position", targets=["Longitude", "Latitude"], subnode_by="ue")
    assert result.trivial == pytest.approx(38.3, rel=0.1)  # the mean distance from the centre of a 100 m square
    assert 0.01 < result.mean < 4
    for model in (result.model(0), result.model()):
        assert model.predict([[50, 50, 0]])[0] == pytest.approx([25 + 50 / 55_597, 60 + 50 / 111_195], abs=1e-4)


def test_geodesic_distance_matches_paris_to_london():
    paris, london = np.array([[48.8566, 2.3522]]), np.array([[51.5074, -0.1278]])
    assert compute_distances_m(paris, london, (0, 1)).item() == pytest.approx(343_500, rel=0.002)


@pytest.mark.parametrize(("low", "high"), [(0, 60), (4_864_000, 4_865_000)])
def test_metre_values_in_latitude_and_longitude_columns_are_not_projected(rng, low, high):
    assert (
        find_degree_columns(["LONGITUDE", "LATITUDE"], rng.uniform(low, high, (50, 2)), Data(task="position")) is None
    )


@pytest.mark.parametrize(
    ("column", "value", "count"),
    [("x", 2147483647, 1), ("x", -999, 60), ("y", 65535, 3), ("x", 8123.5, 1), ("x", 127, 2)],
)
def test_outlier_is_rejected_with_its_location_unless_marked_missing(rng, column, value, count):
    columns = {"ue": np.arange(300) % 3, "x": rng.normal(-80, 8, 300), "y": rng.normal(10, 4, 300)}
    columns[column][100 : 100 + count] = value
    write_csv("a.csv", **columns)
    with pytest.raises(CellfedError, match=f"a.csv, line 102, column '{column}': {value} lies far outside"):
        open_file_source("a.csv", subnode_by="ue")
    missing = {"marker": {column: value}, "fill": -80, "skip_targets": True}
    for shard in load_shards("a.csv", subnode_by="ue", missing=missing).values():
        assert max(np.abs(shard.training.features).max(), np.abs(shard.training.targets).max()) < 130


HEAVY_TAILED_GENERATORS = {
    "linear powers": lambda rng: 10 ** rng.normal(-9, 1.5, (2000, 20)),
    "one over distance squared": lambda rng: rng.uniform(0.03, 1, (2000, 20)) ** -2,
    "bursts": lambda rng: rng.poisson(2, (2000, 5)) + (rng.random((2000, 5)) < 0.02) * rng.uniform(1e3, 1e4, (2000, 5)),
    "seldom heard": lambda rng: np.where(rng.random((2000, 50)) < 0.005, rng.integers(-104, -40, (2000, 50)), -105),
}


@pytest.mark.parametrize("generate_features", HEAVY_TAILED_GENERATORS.values(), ids=HEAVY_TAILED_GENERATORS)
def test_heavy_tails_are_not_outliers(rng, generate_features):
    assert (
        len(build_array_source({"a": (generate_features(rng), rng.normal(size=2000))}, Data(), 0).load("a").training)
        == 1300
    )


def test_fault_spikes_and_small_distant_sites_are_not_outliers(rng):
    x, is_fault = rng.normal(size=(500, 1)), np.arange(500) % 125 == 0
    assert build_array_source(
        {"a": (x + 500 * is_fault[:, None], is_fault)}, Data(task="classification"), 0
    ).list_shard_ids()
    assert build_array_source({"a": (x, x), "b": (x[:4] + 1e4, x[:4])}, Data(), 0).list_shard_ids()
