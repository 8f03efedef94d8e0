import pytest

from cellfed.scenarios import BUILT_IN_SCENARIOS, load_scenario
from cellfed_core.config.loading import MAX_FILE_BYTES, format_scenario, parse_assignments, read_scenario
from cellfed_core.errors import CellfedError

DATA_SECTION = '[data]\npath = "scans.csv"\n'


@pytest.fixture
def read_scenario_text(tmp_path):
    def write_and_read_scenario(text, overrides=None):
        (tmp_path / "mine.toml").write_bytes(text.encode())
        return read_scenario(tmp_path / "mine.toml", overrides)

    return write_and_read_scenario


@pytest.mark.parametrize("name", BUILT_IN_SCENARIOS)
def test_resolved_scenario_round_trips(read_scenario_text, name):
    scenario = load_scenario(name)
    assert read_scenario_text(format_scenario(scenario)).model_dump() == scenario.model_dump()


def test_bom_and_crlf_do_not_change_parsed_scenario(read_scenario_text):
    assert read_scenario_text("\ufeff" + DATA_SECTION.replace("\n", "\r\n")) == read_scenario_text(DATA_SECTION)


def test_file_paths_resolve_against_file_and_override_paths_against_working_directory(
    read_scenario_text, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path.parent)
    scenario = read_scenario_text(DATA_SECTION, {"radio.rate_table": "rates.csv"})
    assert scenario.data.path == str(tmp_path / "scans.csv")
    assert scenario.radio.rate_table == str(tmp_path.parent / "rates.csv")


def test_an_assignment_is_toml_or_text_and_an_empty_one_removes_the_setting(read_scenario_text):
    assignments = ["rounds = 5", "model.hidden=[8, 4]", "federation.method=fedavg", "radio="]
    scenario = read_scenario_text(DATA_SECTION + "[radio]", parse_assignments(assignments))
    assert (scenario.rounds, scenario.model.hidden, scenario.federation.method) == (5, [8, 4], "fedavg")
    assert scenario.radio is None


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        (f"{DATA_SECTION}subnode_bye = 'ue'", "unknown setting 'data.subnode_bye'; did you mean 'data.subnode_by'"),
        (f"round = 8\n{DATA_SECTION}", "did you mean 'rounds'"),
        (f"{DATA_SECTION}missing.fill.speed = 'slow'", "^data.missing.fill: it should be a finite number, or a table"),
        (f"{DATA_SECTION}[raido]", "did you mean 'radio'"),
        (DATA_SECTION.replace("data", "Data"), "did you mean 'data'"),
        (f"{DATA_SECTION}seed = 1", "unknown setting 'data.seed'; did you mean 'seed'"),
        (f"{DATA_SECTION}missing = {{ fil = 0 }}", "did you mean 'data.missing.fill'"),
        (f"{DATA_SECTION}[federation]\ntopology = 'Relay'", "federation.topology = 'Relay'.*'relay'"),
        (f"{DATA_SECTION}[radio]\nresource_blocks = 0", "radio.resource_blocks = 0"),
        (f"{DATA_SECTION}[radio]\nbandwidth_hz = -1e6", "radio.bandwidth_hz = -1000000"),
        (f"{DATA_SECTION}[radio]\nbroadcast_loss = nan", "radio.broadcast_loss = nan"),
        (f"{DATA_SECTION}test_share = 0.9", "leave no rows for training"),
        (f"rounds = true\n{DATA_SECTION}", "rounds = true: it should be a number"),
        (f"{DATA_SECTION}[model]\nhidden = [8, true]", "model.hidden = true"),
        (f"format_version = 99\n{DATA_SECTION}", "format version 99"),
        ("[data]\npath = scans.csv", r"not a TOML file.*line 2, column 8"),
        ("", "needs 'data'"),
    ],
)
def test_invalid_scenario_is_rejected_with_cause(read_scenario_text, text, expected_error):
    with pytest.raises(CellfedError, match=expected_error):
        read_scenario_text(text)


def test_oversized_file_is_rejected(read_scenario_text):
    with pytest.raises(CellfedError, match="larger than the 4 MiB"):
        read_scenario_text(DATA_SECTION + "#" * MAX_FILE_BYTES)
