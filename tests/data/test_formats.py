import json
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsemi.core.errors import InputError
from fedsemi.data import limits
from fedsemi.data.scores import read_scores
from fedsemi.data.text import read_text


def without_blanks(frame, path):
    rows = [row.dropna().to_dict() for _, row in frame.sort_index().iterrows()]
    path.write_text(json.dumps(rows, indent=2))


def beside_a_cover_sheet(frame, path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"column": frame.columns, "meaning": "..."}).to_excel(book, sheet_name="About", index=False)
        frame.to_excel(book, sheet_name="Visits", index=False, startrow=2, startcol=1, na_rep="NA")
        book.sheets["Visits"]["A1"] = "Visits by site"


SAVED = {
    "plain.xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "cover.xlsx": beside_a_cover_sheet,
    "lines.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "lines.json": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "list.json": lambda frame, path: frame.to_json(path, orient="records"),
    "strings.json": lambda frame, path: frame.astype(str).to_json(path, orient="records"),
    "sparse.json": without_blanks,
    "windows.csv": lambda frame, path: frame.to_csv(path, index=False, encoding="cp1252"),
    "unicode.txt": lambda frame, path: frame.to_csv(path, index=False, sep="\t", encoding="utf-16"),
}


@pytest.fixture
def saved(tmp_path, load, roles):
    def saved(frame, name, **keys):
        SAVED[name](frame, tmp_path / name)
        return load(name, **roles | keys)

    return saved


@pytest.mark.parametrize("name", SAVED)
def test_every_format_gives_the_clean_result(frame, read, saved, name):
    frame = frame.replace({"ill": "décès – €"})
    frame.loc[0, "dose"] = np.nan
    split = saved(frame, name)
    assert split.fingerprint == read(frame.to_csv(index=False)).fingerprint
    assert split.classes == ("None", "décès – €", "well")


@pytest.mark.parametrize("name", SAVED)
def test_every_format_of_scores(tmp_path, name):
    SAVED[name](pd.DataFrame({"member": [False, True, True], "score": [1.234, 2.5, -3]}), tmp_path / name)
    assert [side.tolist() for side in read_scores(tmp_path / name)] == [[1.234], [2.5, -3]]


@pytest.mark.parametrize(("name", "row"), [("plain.xlsx", 202), ("cover.xlsx", 204), ("list.json", 201)])
def test_a_row_of_sums_is_named_in_every_format(frame, saved, name, row):
    frame.loc[200] = ["All", frame["age"].sum(), frame["dose"].sum(), None, None]
    with pytest.raises(InputError, match=f"row {row} holds the totals"):
        saved(frame, name)


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(["a", "9,5", ";", "Zürich", "é", "ß", " €", " – "])).map("".join),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_text_comes_back_from_every_encoding(tmp_path_factory, text, encoding):
    path = tmp_path_factory.getbasetemp() / "text.csv"
    path.write_bytes(f"name\r\n{text}\r\n".encode(encoding))
    assert read_text(path) == f"name\n{text}\n"


def test_a_stored_number_is_not_read_by_another_columns_decimal_comma(frame, saved):
    frame = frame.assign(age="1,5", dose=[1.125, 2.375, "NA", 4.625] * 50)
    assert saved(frame, "list.json", scale="none").features[:2, :2].tolist() == [[1.5, 1.125], [1.5, 2.375]]


def test_a_nested_value_is_refused_unless_dropped(frame, saved):
    nested = frame.assign(tags=[["a"], {"b": 1}] * 100)
    with pytest.raises(InputError, match="column 'tags' holds lists"):
        saved(nested, "list.json")
    assert saved(nested, "list.json", drop_columns=["tags"]).fingerprint == saved(frame, "list.json").fingerprint


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("t.jsonl", '{"label": 1}\n{"label": \n', "JSON.*line 3"),
        ("t.json", '[{"label": 1}, [2]]', "row 2: .2. is no record"),
        ("t.json", '{"label": {"0": 1}}', "no list of records"),
        ("t.json", '[{"age": 1}, {"Age": 2}]', "'age' in some records and 'Age' in others"),
        ("t.xlsx", "a,label\n1,2\n", "cannot be read as an Excel workbook"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, load, name, content, words):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=f"{name}.*{words}"):
        load(name)


def test_a_table_over_several_sheets_is_not_cut_short(frame, tmp_path, load, roles):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        frame[:100].to_excel(book, sheet_name="May", index=False)
        frame[100:].to_excel(book, sheet_name="June", index=False)
    with pytest.raises(InputError, match="sheets 'May', 'June'"):
        load("t.xlsx", **roles)


def test_a_workbook_without_a_header(frame, read, tmp_path, load):
    frame.to_excel(tmp_path / "t.xlsx", index=False, header=False)
    split = load("t.xlsx", header=False, label_column="5", client_column="1")
    assert split.fingerprint == read(frame.to_csv(index=False)).fingerprint


def test_a_workbook_is_measured_unpacked(tmp_path, load, monkeypatch):
    with zipfile.ZipFile(tmp_path / "t.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(1 << 20))
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 1 << 19)
    with pytest.raises(InputError, match="the limit is"):
        load("t.xlsx")


def test_a_far_cell_does_not_fill_the_sheet(frame, saved, tmp_path, load, roles):
    clean = saved(frame, "plain.xlsx")
    book = openpyxl.load_workbook(tmp_path / "plain.xlsx")
    book.active["XFD100000"] = " "
    book.save(tmp_path / "far.xlsx")
    assert load("far.xlsx", **roles).fingerprint == clean.fingerprint


@pytest.mark.parametrize("name", ["plain.xlsx", "list.json"])
def test_too_many_values_are_refused_before_they_are_typed(frame, saved, monkeypatch, name):
    monkeypatch.setattr(limits, "MAX_VALUES", 500)
    with pytest.raises(InputError, match="the limit is 500 values"):
        saved(frame.assign(age=["40 kg"] * 200), name)
