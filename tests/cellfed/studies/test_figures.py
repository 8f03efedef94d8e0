import pytest

from cellfed.studies.grid import parse_grid
from cellfed.studies.run_metrics import (
    compute_jain_index,
    compute_mean_age_s,
    compute_mean_if_complete,
    find_time_to_target_s,
)
from cellfed_core.errors import CellfedError
from cellfed_core.storage.spreadsheet import escape_csv_cell

ROUNDS = [
    {"emulated_s": 1, "mean": 5.0, "mean_age_s": 2},
    {"emulated_s": 2, "mean": None, "mean_age_s": 2},
    {"emulated_s": 10, "mean": 3.0, "mean_age_s": 7},
]


@pytest.mark.parametrize(
    ("counts", "expected_index"), [([3, 3, 3], 1), ([6, 0, 0], 1 / 3), ([1, 3], 16 / 20), ([0, 0], None)]
)
def test_jain_index_matches_known_values(counts, expected_index):
    assert compute_jain_index(counts) == expected_index


def test_mean_age_is_weighted_by_round_duration():
    assert compute_mean_age_s(ROUNDS) == (2 + 2 + 8 * 7) / 10


@pytest.mark.parametrize(
    ("target", "higher_is_better", "time_s"), [(5, False, 1), (4, False, 10), (2, False, None), (4, True, 1)]
)
def test_time_to_a_target_is_the_end_of_the_first_round_that_reaches_it(target, higher_is_better, time_s):
    assert find_time_to_target_s(ROUNDS, target, higher_is_better) == time_s


def test_a_mean_over_seeds_needs_every_seed():
    assert (compute_mean_if_complete([1, 2]), compute_mean_if_complete([1, None]), compute_mean_if_complete([])) == (
        1.5,
        None,
        None,
    )


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1, 2.5", [1, 2.5]),
        ("none,float16,", ["none", "float16"]),
        ("0.1,subnode", [0.1, "subnode"]),
        ("true,false", [True, False]),
        ("[8],[16,8]", [[8], [16, 8]]),
        ('"a,b","c"', ["a,b", "c"]),
    ],
)
def test_grid_values_are_parsed_as_toml_or_bare_strings(text, values):
    assert parse_grid([f"key={text}"]) == {"key": values}


@pytest.mark.parametrize("axis", ["rounds", "rounds=", "=1,2"])
def test_a_grid_needs_a_key_and_values(axis):
    with pytest.raises(CellfedError, match="expected KEY=A,B"):
        parse_grid([axis])


@pytest.mark.parametrize("cell", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1+1", "\n=1"])
def test_spreadsheet_formula_is_escaped(cell):
    assert escape_csv_cell(cell) == f"'{cell}"


@pytest.mark.parametrize("cell", ["-1", "+2.5", "los", "a=b", ""])
def test_non_formula_cells_are_unchanged(cell):
    assert escape_csv_cell(cell) == cell
