import numpy as np
import pytest

from cellfed.runtime.preflight.scenario_checks import check_scenario
from cellfed.scenarios import load_scenario
from cellfed_core.config.loading import apply_overrides
from cellfed_core.config.schema.radio import Radio
from cellfed_core.errors import CellfedError
from cellfed_core.radio.network import RadioNetwork

IDS = [f"ue{index}" for index in range(300)]
ROAMING_MODELS = ["straight", "waypoints"]
TRACKS = "subnode,time_s,x_m,y_m\na,0,0,0\nb,10,800,30\na,10,30,40\na,20,30,140\n"


def build_network(**settings):
    return RadioNetwork(Radio(**{"cells": 3, "mobility_m_per_s": 30} | settings), 0)


@pytest.fixture
def load_position_table(tmp_path):
    def load_table(text, **settings):
        (tmp_path / "tracks.csv").write_text(text, encoding="utf-8")
        return build_network(position_table=str(tmp_path / "tracks.csv"), **settings)

    return load_table


@pytest.mark.parametrize("mobility", ROAMING_MODELS)
def test_roaming_subnodes_start_at_home_keep_their_speed_and_visit_other_cells(mobility):
    radio, sites = build_network(mobility=mobility), build_network().layout.sites
    assert radio.compute_positions(IDS, 0) == pytest.approx(build_network().compute_positions(IDS, 0))
    for elapsed_s in (3, 1000):
        points = radio.compute_positions(IDS, elapsed_s)
        steps_m = abs(radio.compute_positions(IDS, elapsed_s + 0.1) - points)
        assert steps_m.max() < 3 + 1e-5 and np.median(steps_m) == pytest.approx(3)
        assert abs(points - sites.mean()).max() <= 1000
    assert np.mean(abs(points[:, None] - sites).argmin(axis=1) != radio.get_serving_cells(IDS)) == pytest.approx(
        2 / 3, abs=0.1
    )


@pytest.mark.parametrize("mobility", ROAMING_MODELS)
def test_path_is_independent_of_other_subnodes_and_call_order(mobility):
    batched, resumed = (
        build_network(mobility=mobility).compute_received_dbm(IDS[:20], 321.0),
        build_network(mobility=mobility),
    )
    resumed.compute_positions(IDS[10:40], 900)
    assert np.array_equal([resumed.compute_received_dbm([subnode], 321.0)[0] for subnode in IDS[:20]], batched)


def test_table_positions_are_interpolated_and_clamped_at_both_ends(load_position_table):
    radio = load_position_table(TRACKS)
    assert [radio.compute_positions(["a"], time_s)[0] for time_s in (0, 5, 15, 99)] == [
        0,
        15 + 20j,
        30 + 90j,
        30 + 140j,
    ]
    assert radio.compute_positions(["b"], 0)[0] == 800 + 30j
    assert radio.mobility.compute_travelled_m(radio.get_keys(["a", "b"]), 15).tolist() == [100, 0]
    assert radio.get_serving_cells(["a", "b"]).tolist() == [0, 1]


def test_table_of_a_modelled_path_reproduces_its_links(load_position_table):
    model = build_network(mobility="straight", mobility_m_per_s=1)
    ids = [
        subnode
        for subnode in IDS[:30]
        if abs(np.diff([model.compute_positions([subnode], t)[0] for t in (0, 80)])) > 79.99
    ]
    rows = [(ue, t, point) for t in (0, 80) for ue, point in zip(ids, model.compute_positions(ids, t), strict=True)]
    radio = load_position_table(
        "subnode,t,x,y\n" + "".join(f"{ue},{t},{point.real},{point.imag}\n" for ue, t, point in rows)
    )
    assert radio.compute_received_dbm(ids, 70) == pytest.approx(model.compute_received_dbm(ids, 70), abs=1e-3)


@pytest.mark.parametrize(
    "text",
    [
        "Y (km);X (km);Subnode;Time (ms)\n0;0;a;5000\n0,04;0,03;a;15000\n",
        "subnode,timestamp,posx,posy\na,2024-05-01 10:00:10,30,40\na,2024-05-01 10:00:00,0,0\n",
        "subnode,Time,Date,northing,easting\na,23:59:55,2024-05-01,0,0\na,00:00:05,2024-05-02,40,30\n",
        "subnode,y,x\na,20,15\na,20,15\n",
    ],
)
def test_alternative_table_formats_give_the_same_position(load_position_table, text):
    assert load_position_table(text).compute_positions(["a"], 5)[0] == pytest.approx(15 + 20j)


def test_degrees_are_projected_around_the_sites(load_position_table):
    radio = load_position_table("subnode,lat,lon\na,60.001,179.999\nb,59.999,-179.999\n", cells=1)
    assert radio.compute_positions(["a", "b"], 0) == pytest.approx([-55.6 + 111.2j, 55.6 - 111.2j], abs=0.3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TRACKS.replace("b,", "c,"), "lacks subnode 'b'"),
        (TRACKS + "a,20,0,0\n", "line 6.*two positions at one time"),
        (TRACKS.replace("800", "500800"), "line 3.*499,934 m from the nearest site"),
        ("subnode,time_s,lat,lon\na,0,52,13\na,1,0,0\nb,0,52,13\n", "line 3.*from the nearest site"),
        (TRACKS.replace("800", ""), "line 3.*missing"),
        (TRACKS.replace("y_m", "height"), "needs the columns x_m and y_m"),
        (TRACKS.replace("x_m,y_m", "lon,lat"), "140 is not a latitude"),
        ("subnode,time_s,timestamp,x,y\na,0,0,0,0\n", "both 'time_s' and 'timestamp'"),
    ],
)
def test_invalid_table_is_rejected_with_the_cause(load_position_table, text, message):
    with pytest.raises(CellfedError, match=f"radio.position_table: .*{message}"):
        load_position_table(text).validate_subnodes(["a", "b"])


def test_a_mistyped_id_in_the_table_is_named(tmp_path, caplog):
    def check_table(second_id):
        (table := tmp_path / "tracks.csv").write_text(f"subnode,time_s,x_m,y_m\nue-001,0,0,0\n{second_id},9,5,5\n")
        settings = {"federation.subnodes": 1, "radio.position_table": str(table)}
        check_scenario(apply_overrides(load_scenario("clusters"), settings))

    check_table("UE-001")
    assert "the data lacks" not in caplog.text
    check_table("ue-OO1")
    assert "column 'subnode': 'ue-OO1' is an id that the data lacks" in caplog.text
