import gzip
import unicodedata

import duckdb
import h5py
import numpy as np
import openpyxl
import pytest
import scipy.io

from cellfed_core.config.schema.data import Data
from cellfed_core.data.readers.file_reader import read_file
from cellfed_core.data.readers.text_table import MAX_LINE_CHARACTERS
from cellfed_core.errors import CellfedError

CLEAN_CSV = "phone,room,ap1,ap2\n007,Küche,-71.5,1200\n007,hall,-70,3\n12,hall,-40.25,4\n"
GERMAN_CSV = CLEAN_CSV.replace(",", ";").replace(".", ",")
HEADER, *DATA_LINES = CLEAN_CSV.splitlines()
ROOM_SETTINGS = {"task": "classification", "targets": ["room"], "subnode_by": "phone"}


@pytest.fixture
def read_table(tmp_path):
    def read_table(content, name="scans [1].csv", **settings):
        path = tmp_path / name
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        parsed_file = read_file(path, Data(**{**ROOM_SETTINGS, **settings}))
        return parsed_file.partition, parsed_file.subnode_ids

    return read_table


def assert_matches_clean_csv(partition, subnode_ids):
    assert subnode_ids.tolist() == ["007", "007", "12"]
    assert partition.rows.targets.tolist() == ["Küche", "hall", "hall"]
    assert partition.rows.features.tolist() == [[-71.5, 1200], [-70, 3], [-40.25, 4]]


CSV_VARIANTS = {
    "clean": CLEAN_CSV,
    "byte-order mark and CRLF": "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN_CSV.replace("\n", "\r"),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "decimal commas": GERMAN_CSV,
    "thousands points": GERMAN_CSV.replace("1200", "1.200,0"),
    "thousands spaces": GERMAN_CSV.replace("1200", "1\u00a0200"),
    "thousands commas": CLEAN_CSV.replace("1200", '"1,200"'),
    "typographic minus": CLEAN_CSV.replace("-", "\u2212"),
    "separator hint": "sep=;\n" + GERMAN_CSV,
    "title": "Survey, second floor\n\n" + CLEAN_CSV,
    "padded title": "Survey;;;\n;;;\n" + GERMAN_CSV,
    "empty rows": "\n".join([HEADER, "", DATA_LINES[0], ",,,", "  ", *DATA_LINES[1:], ",,,", ""]),
    "names in capitals with spaces": "\n".join([" PHONE , Room,AP1 ,ap2", *DATA_LINES]),
    "spaces around values": CLEAN_CSV.replace(",", " , "),
    "quotes everywhere": "\n".join('"' + line.replace(",", '","') + '"' for line in CLEAN_CSV.splitlines()),
    "exported index": "\n".join([f",{HEADER}", *(f"{index},{line}" for index, line in enumerate(DATA_LINES))]),
    "trailing separators": CLEAN_CSV.replace("\n", ",\n"),
    "header as a comment": "# " + CLEAN_CSV,
    "decomposed accents": unicodedata.normalize("NFD", CLEAN_CSV),
    "whole numbers as floats": CLEAN_CSV.replace("\n12,", "\n12.0,"),
}


@pytest.mark.parametrize("text", CSV_VARIANTS.values(), ids=CSV_VARIANTS)
def test_csv_formatting_variants_parse_like_the_clean_file(read_table, text):
    assert_matches_clean_csv(*read_table(text))


def test_gzip_and_explicit_encoding_are_decoded(read_table):
    assert_matches_clean_csv(*read_table(gzip.compress(CLEAN_CSV.encode()), "scans.CSV.GZ"))
    assert_matches_clean_csv(*read_table(CLEAN_CSV.encode("utf-16"), encoding="utf-16"))


def test_parquet_and_npz_read_like_text(read_table, tmp_path):
    (tmp_path / "scans.csv").write_text(CLEAN_CSV, encoding="utf-8")
    duckdb.read_csv(tmp_path / "scans.csv", dtype={"phone": "VARCHAR"}).write_parquet(str(tmp_path / "scans.parquet"))
    assert_matches_clean_csv(*read_table(None, "scans.parquet"))
    phone, room, ap1, ap2 = np.array([line.split(",") for line in DATA_LINES]).T
    np.savez(tmp_path / "scans.npz", phone=phone, room=room, ap1=ap1.astype(float), ap2=ap2.astype(int))
    assert_matches_clean_csv(*read_table(None, "scans.npz"))


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()  # the default first sheet stays empty
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)


WORKBOOK_ROWS = [["007", "Küche", -71.5, 1200], ["007", "hall", "-70", 3.0], [12, "hall", -40.25, 4]]


def test_workbook_parses_like_csv_and_errors_report_the_row(read_table, tmp_path):
    write_workbook(
        tmp_path / "a.xlsx", scans=[["Survey, second floor"], [], HEADER.split(","), *WORKBOOK_ROWS, [None] * 4]
    )
    assert_matches_clean_csv(*read_table(None, "a.xlsx"))
    write_workbook(
        tmp_path / "b.xlsx", about=[["hello"]], scans=[[], HEADER.split(","), *WORKBOOK_ROWS, [1, "hall", "#DIV/0!", 1]]
    )
    with pytest.raises(CellfedError, match="has the sheets about, scans; name one in"):
        read_table(None, "b.xlsx")
    with pytest.raises(CellfedError, match="line 6, column 'ap1': '#DIV/0!' is not a number"):
        read_table(None, "b.xlsx", sheet="scans")


def test_matlab_and_hdf5_files_read_like_text(read_table, tmp_path):
    phone, room, ap1, ap2 = np.array([line.split(",") for line in DATA_LINES], object).T
    numeric_columns = {"ap1": ap1.astype(float), "ap2": ap2.astype(int)}
    scipy.io.savemat(
        tmp_path / "a.mat", {"phone": phone, "room": room.astype(str), **numeric_columns, "carrier_hz": 3.5e9}
    )
    assert_matches_clean_csv(*read_table(None, "a.mat"))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(
            {
                "phone": phone.tolist(),
                "room": room.tolist(),
                "scans/ap1": numeric_columns["ap1"][:, None],
                "scans/ap2": numeric_columns["ap2"],
                "fs": 1,
            }
        )
    assert_matches_clean_csv(*read_table(None, "a.h5"))


def test_matlab_rows_on_the_last_axis_and_version_7_3_are_supported(read_table, tmp_path):
    cir = np.arange(15).reshape(5, 3) * 1j
    scipy.io.savemat(tmp_path / "a.mat", {"phone": [1, 1, 2, 2, 2], "room": np.arange(5), "cir": cir.T})
    with h5py.File(tmp_path / "b.mat", "w", userblock_size=512) as file:
        pairs = np.rec.fromarrays([cir.real.T, cir.imag.T], names="real,imag")
        file.update({"phone": np.ones((1, 5)), "room": np.arange(5.0)[None], "cir": pairs})
    with (tmp_path / "b.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    for name in ("a.mat", "b.mat"):
        assert read_table(None, name)[0].rows.features[:, :, 1].tolist() == cir.imag.tolist()


def test_arrays_keep_their_shape_and_complex_values_gain_an_axis(read_table, tmp_path):
    np.savez(tmp_path / "cir.npz", phone=[1.0, 2.0], room=[0, 1], cir=[[1 + 2j, 3], [4j, 5]])
    partition, subnode_ids = read_table(None, "cir.npz")
    assert partition.rows.features.tolist() == [[[1, 2], [3, 0]], [[0, 4], [5, 0]]]
    assert subnode_ids.tolist() == ["1", "2"]
    list_relation = duckdb.sql("SELECT * FROM (VALUES (1, 'a', [1, 2]), (2, 'b', [3, 4])) AS rows(phone, room, cir)")
    list_relation.write_parquet(str(tmp_path / "cir.parquet"))
    assert read_table(None, "cir.parquet")[0].rows.features.tolist() == [[1, 2], [3, 4]]


INVALID_CONTENT_BY_MESSAGE = {
    "is empty": "",
    "has no rows": HEADER,
    "line 3, column 'ap1': '#DIV/0!' is not a number": CLEAN_CSV.replace("-70", "#DIV/0!"),
    "line 6, column 'ap1': 'weak' is not a number": "Title\n\n" + CLEAN_CSV.replace("-40.25", "weak"),
    "line 3, column 'ap1': inf is not a finite": CLEAN_CSV.replace("-70", "inf"),
    "line 3, column 'ap1': the value is missing; data.missing": CLEAN_CSV.replace("-70", ""),
    "line 4, column 'phone': the value is missing": CLEAN_CSV.replace("\n12,", "\n,"),
    "line 3: the header in line 1 has 4 columns, but this row has 5": CLEAN_CSV.replace("-70", "-70,1"),
    "line 3: the header in line 1 has 4 columns, but this row has 3": CLEAN_CSV.replace("-70,", ""),
    "line 3: a quoted value is malformed": CLEAN_CSV.replace("007,hall", '007,"hall'),
    "line 5, column 1: 'total' marks a row of totals": CLEAN_CSV + "Total,hall,-181.75,1207\n",
    "line 2, column 'ap1': 1.234 can be read in two ways": "phone;room;ap1\n1;a;1.234\n",
    "line 2, column 'ap1': 1,234 can be read in two ways": 'phone,room,ap1\n1,a,"1,234"\n',
    "no column 'room'; did you mean 'rooms'": CLEAN_CSV.replace("room", "Rooms"),
    "2 columns called 'ap1'": CLEAN_CSV.replace("ap2", "ap1"),
    "line 2, column 'room': an id or a label may have 256": CLEAN_CSV.replace("Küche", "x" * 300),
    "is not utf-8 text .* set data.encoding": CLEAN_CSV.encode("cp1252"),
}


@pytest.mark.parametrize(
    ("expected_message", "content"), INVALID_CONTENT_BY_MESSAGE.items(), ids=INVALID_CONTENT_BY_MESSAGE
)
def test_invalid_or_ambiguous_file_is_rejected_with_cause_and_location(read_table, expected_message, content):
    with pytest.raises(CellfedError, match=expected_message) as error_info:
        read_table(content)
    assert "\n" not in str(error_info.value)


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [
        ("a.csv.gz", "not a valid gzip file"),
        ("a.npz", "not an npz archive"),
        ("a.parquet", "cannot be read"),
        ("a.xlsx", "not a valid Excel workbook"),
        ("a.mat", "not a valid MATLAB file"),
        ("a.h5", "not a valid HDF5 file"),
        ("a.xls", "save the data as CSV"),
    ],
)
def test_content_that_mismatches_the_file_extension_is_rejected(read_table, name, expected_message):
    with pytest.raises(CellfedError, match=expected_message):
        read_table(CLEAN_CSV, name)


def test_overlong_line_is_rejected(read_table):
    with pytest.raises(CellfedError, match="line 1: a line may hold"):
        read_table("1" * MAX_LINE_CHARACTERS)


@pytest.mark.parametrize(
    ("arrays", "expected_message"),
    [
        ({"ap": np.array([{}, {}])}, "'ap' cannot be read as an array"),
        ({"ap": [1, 2, 3]}, "'ap' has 3 rows, but 'phone' has 2"),
        ({"ap": [1, np.nan]}, "index 1, column 'ap': the value is missing"),
    ],
)
def test_invalid_npz_archive_is_rejected(read_table, tmp_path, arrays, expected_message):
    np.savez(tmp_path / "a.npz", phone=[1, 2], room=[0, 1], **arrays)
    with pytest.raises(CellfedError, match=expected_message):
        read_table(None, "a.npz")


@pytest.mark.parametrize(("decimal", "value"), [(".", 1.234), (",", 1234)])
def test_decimal_setting_resolves_an_ambiguous_number(read_table, decimal, value):
    assert read_table("phone;room;ap1\n1;a;1.234\n", decimal=decimal)[0].rows.features.tolist() == [[value]]


@pytest.mark.parametrize(("marker", "cell_text"), [(100, "100.0"), ("not heard", "Not Heard"), (None, "n/a")])
def test_markers_and_empty_cells_are_filled(read_table, marker, cell_text):
    partition, _ = read_table(
        f"phone,room,ap1,ap2\n1,a,{cell_text},-3\n1,a,,-4\n", missing={"marker": marker, "fill": -105}
    )
    assert partition.rows.features.tolist() == [[-105, -3], [-105, -4]]


def test_decimal_mark_is_detected_from_a_late_row(read_table):
    partition, _ = read_table("phone;room;ap1\n" + "1;a;1.234\n" * 500 + "1;a;0.5\n")
    assert partition.rows.features[[0, -1], 0].tolist() == [1.234, 0.5]


def test_ids_and_labels_are_not_type_converted(read_table):
    partition, subnode_ids = read_table("phone,room,ap1\n007,NA,1\n7,1.10,1\n1e3,1.1,1\n1.0,true,1\n")
    assert subnode_ids.tolist() == ["007", "7", "1e3", "1.0"]
    assert partition.rows.targets.tolist() == ["NA", "1.10", "1.1", "true"]


def test_large_coordinates_keep_their_precision(read_table):
    partition, _ = read_table("phone,north,y\n1,4864920.7531,4864921.0001\n", task="regression", targets=["y"])
    assert (partition.rows.features.item(), partition.rows.targets.item()) == (4864920.7531, 4864921.0001)


def test_unnamed_column_is_retained(read_table):
    partition, subnode_ids = read_table(CLEAN_CSV.replace("ap1", ""))
    assert_matches_clean_csv(partition, subnode_ids)
    assert partition.feature_names == ("column 3", "ap2")


def test_names_that_look_like_queries_or_patterns_stay_text(read_table):
    names = ["x'); DROP TABLE cells; --", "rss[0]"]
    partition, _ = read_table(f"phone,room,{','.join(names)},rss0\n1,a,1,2,3\n", features=names)
    assert partition.rows.features.tolist() == [[1, 2]]


def test_the_columns_of_one_pattern_share_a_unit(read_table):
    partition, _ = read_table("phone,room,AP1,floor,AP2\n1,a,1,2,3\n", features=["ap*", "floor"])
    assert (partition.feature_names, partition.feature_units) == (("AP1", "AP2", "floor"), (0, 0, 1))


def test_decimal_mark_applies_only_to_text_cells_of_a_workbook(read_table, tmp_path):
    write_workbook(
        tmp_path / "a.xlsx", scans=[["phone", "room", "ap1"], [1, "a", 1.234], [1, "a", "1.234"], [1, "a", "2,5"]]
    )
    assert read_table(None, "a.xlsx", decimal=",")[0].rows.features.tolist() == [[1.234], [1234], [2.5]]


def test_line_number_counts_the_lines_of_a_quoted_value(read_table):
    with pytest.raises(CellfedError, match="line 5, column 'ap1': 'weak' is not a number"):
        read_table('phone,room,ap1\n1,"first\nfloor",1\n1,hall,2\n1,hall,weak\n')


@pytest.mark.parametrize("pattern", ["({})", "{}-"])
def test_accounting_negatives_do_not_become_categories(read_table, pattern):
    rows = "".join(f"1,a,{pattern.format(value)}\n" for value in (71.5, 70, 40))
    with pytest.raises(CellfedError, match=r"line 2, column 'ap1': .* is not a number"):
        read_table("phone,room,ap1\n" + rows)
