"""Matching of differently formatted ids in rate tables, position tables and drive-test file names."""

import pytest

from cellfed_core.config.schema.radio import Radio
from cellfed_core.errors import CellfedError
from cellfed_core.radio.network import RadioNetwork

HEADERS = {"rate_table": "subnode,round,uplink_bps,downlink_bps", "position_table": "subnode,time_s,x_m,y_m"}
both_tables = pytest.mark.parametrize("setting", HEADERS)


def load_network(directory, setting, rows):
    path = directory / "table.csv"
    path.write_text("\n".join([HEADERS[setting], *(f"{subnode},{time},{value},1" for subnode, time, value in rows)]))
    return RadioNetwork(Radio(**{setting: str(path)}), seed=0)


def get_values(network, ids, time):
    return list(
        network.compute_channels(ids, time, 0).uplink_bps
        if network.rate_table
        else network.compute_positions(ids, time).real
    )


@both_tables
def test_respelled_rows_are_matched(tmp_path, setting, caplog):
    spellings = {"7": ("7", "7.0"), "08": ("8", "008"), "1000": ("1E+3", "1000"), "ue-001": ("UE-001", "ue - 1")}
    rows = [
        (spelling, time, 10 * index + time)
        for index, pair in enumerate(spellings.values())
        for time, spelling in enumerate(pair, 1)
    ]
    network = load_network(tmp_path, setting, rows)
    assert get_values(network, list(spellings), 2) == [2, 12, 22, 32]
    assert get_values(network, list(spellings), 0) == [1, 11, 21, 31]
    network.validate_subnodes(list(spellings))
    assert not caplog.messages


@both_tables
@pytest.mark.parametrize(
    ("rows", "ids", "cause"),
    [
        ([("7", 1, 1), ("007", 1, 2)], ["7"], "line 3.*'007' could be subnode '7'"),
        ([("7", 1, 1), ("007", 1, 2)], ["07"], "line 3.*'007' and '7' could both be subnode '07'"),
        ([("7", 1, 1)], ["7", "007"], "line 2.*'7' could be subnode '7' or '007'"),
        ([("1", 1, 1), ("1000", 1, 2), ("1.000", 2, 3)], ["1", "1000"], "line 4.*'1.000' matches no subnode"),
        ([("a", 1, 1), ("<b>", 1, 2)], ["a", "b"], "line 3.*'<b>' matches no subnode.*lacks subnode 'b'"),
        ([("353918051234567", 1, 1), ("3.53918E+14", 2, 2)], ["353918051234567"], "line 3.*3.53918E.14.*rounded"),
    ],
)
def test_ambiguous_rows_are_rejected_with_line_and_value(tmp_path, setting, rows, ids, cause):
    with pytest.raises(CellfedError, match=f"radio.{setting}: .*{cause}"):
        load_network(tmp_path, setting, rows).validate_subnodes(ids)


@both_tables
def test_distinct_subnodes_stay_separate_and_unmatched_rows_are_named(tmp_path, setting, caplog):
    network = load_network(tmp_path, setting, [("7", 1, 1), ("007", 1, 2), ("late", 1, 3), ("O07", 2, 4)])
    network.validate_subnodes(["7", "007"], ["7", "007", "late"])
    assert get_values(network, ["7", "007"], 2) == [1, 2]
    assert len(caplog.messages) == 1 and "line 5, column 'subnode': 'O07' is an id that the data lacks" in caplog.text


def test_drive_test_files_match_respelled_ids(tmp_path):
    for name, rsrp_dbm in (("007", -70), ("UE-a", -80), ("01", -90), ("001", -100)):
        (tmp_path / f"{name}.csv").write_text(f"time_s,RSRP\n0,{rsrp_dbm}\n1,-120\n100,-120\n")
    drive_test = RadioNetwork(Radio(drive_test=str(tmp_path)), seed=0).drive_test
    assert list(drive_test.get_levels(["7", "ue-A", "01"], 0)[0]) == [-70, -80, -90]
    with pytest.raises(CellfedError, match="could both be subnode '1'"):
        drive_test.get_levels(["1"], 0)
