import pytest

from cellfed_core.config.schema.radio import Radio
from cellfed_core.errors import CellfedError
from cellfed_core.radio.network import RadioNetwork

HEADER = "subnode,uplink_mbps,downlink_mbps"


@pytest.fixture
def load_rate_table(tmp_path):
    def load_rate_table(text, **settings):
        path = tmp_path / "drive test [2].csv"
        path.write_bytes(text.encode())
        return RadioNetwork(Radio(rate_table=str(path), **settings), seed=0)

    return load_rate_table


@pytest.mark.parametrize(
    "text",
    [
        f"{HEADER}\n007,1.5,20\n7,0.01,4\n",
        "\ufeffSubnode;Uplink_Mbps;Downlink_Mbps\r\n007;1,5;20\r\n7;0,01;4\r\n;;\r\n",
        "Drive test\n\nsubnode\tnotes\tuplink_kbps\tdownlink_bps\n7\tcellar\t10\t4e6\n007\t\t1500\t2e7\n",
        f",{HEADER}\n0, 007 , 1.5 ,20\n1,7,0.01,4",
        "Subnode,Uplink (Mbps),downlink mbps\n007,1.5,20\n7,0.01,4\n",
    ],
    ids=["plain", "spreadsheet", "title and notes", "pandas", "headings in words"],
)
def test_measured_rates_are_used_as_they_are_saved(load_rate_table, text):
    radio = load_rate_table(text)
    channels = radio.compute_channels(["7", "007"], 3, 10.0, {"7": 0, "007": 1})
    assert list(channels.uplink_bps) == [1e4, 1.5e6]
    assert list(channels.downlink_bps) == [4e6, 2e7]
    assert radio.get_compute_speed("7") == RadioNetwork(Radio(), seed=0).get_compute_speed("7")


def test_the_table_can_give_cells_and_speeds(load_rate_table):
    radio = load_rate_table(f"{HEADER},cell,samples_per_s\na,1,1,2,50\nb,1,1,0,70\n", cells=3)
    assert [(radio.get_serving_cell(subnode), radio.get_compute_speed(subnode)) for subnode in "ab"] == [
        (2, 50),
        (0, 70),
    ]
    assert list(radio.compute_channels(["b", "a"], 1, 0).speed) == [70, 50]


def test_row_applies_from_its_round_until_the_next_row(load_rate_table):
    radio = load_rate_table(f"{HEADER},round\na,3,1,5\nb,7,1,3\na,2,1,2\n")
    rates = [
        list(radio.compute_channels(["a", "b"], round_number, 0).uplink_bps / 1e6) for round_number in (0, 2, 4, 5, 99)
    ]
    assert rates == [[2, 7], [2, 7], [2, 7], [3, 7], [3, 7]]


def test_missing_subnode_is_reported(load_rate_table):
    radio = load_rate_table(f"{HEADER}\na,1,1\n")
    radio.validate_subnodes(["a"])
    with pytest.raises(CellfedError, match=r"radio\.rate_table.*lacks subnode 'b'"):
        radio.validate_subnodes(["a", "b"])


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "is empty"),
        (f"{HEADER}\n", "has no rows"),
        ("device,uplink_mbps,downlink_mbps\na,1,1\n", "no column 'subnode'"),
        ("subnode,uplink,downlink\na,1,1\n", "needs a column uplink_bps"),
        (f"{HEADER},uplink_bps\na,1,1,1\n", "uplink_bps more than once"),
        (f"{HEADER}\na,1,1\nb,0,1\n", "line 3.*uplink_mbps.*'0' is not a positive number"),
        (f"{HEADER}\na,1,\n", "line 2.*downlink_mbps.*'' is not a positive number"),
        (f"{HEADER}\na,fast,1\n", "'fast' is not a number"),
        (f"{HEADER}\n,1,1\n", "line 2.*missing"),
        (f"{HEADER}\na,1,1\na,2,2\n", "line 3.*'a' is repeated"),
        (f"{HEADER}\na,1,1\nb,2,2\nTotal,3,3\n", "line 4.*row of totals"),
        (f'{HEADER}\na,"1,500",1\n', "line 2.*1,500 can be read in two ways$"),
        (f"{HEADER},cell\na,1,1,1\n", r"radio\.cells is 1"),
        (f"{HEADER},round\na,1,1,1.5\n", "an integer from 0"),
        (f"{HEADER},round,samples_per_s\na,1,1,1,5\na,1,1,2,6\n", "the same in every row of 'a'"),
        (f"{HEADER},sample_per_s\na,1,1,5\n", "did you mean 'samples_per_s'"),
    ],
)
def test_invalid_table_is_rejected_with_the_cause(load_rate_table, text, expected_message):
    with pytest.raises(CellfedError, match=rf"^radio\.rate_table: .*{expected_message}"):
        load_rate_table(text)


def test_missing_file_is_rejected(tmp_path):
    with pytest.raises(CellfedError, match=r"radio\.rate_table.*does not exist"):
        RadioNetwork(Radio(rate_table=str(tmp_path / "rates.csv")), seed=0)
