import numpy as np
import pandas as pd
import pytest

from fedsemi.core.errors import InputError
from fedsemi.data import limits


def grouped(value):
    return f"{value:,.2f}".translate(str.maketrans(",.", ".,"))


SAVED = {
    "semicolons and decimal commas": lambda frame: frame.to_csv(index=False, sep=";", decimal=","),
    "thousands points": lambda frame: frame.to_csv(index=False, sep=";", float_format=grouped),
    "quoted thousands commas": lambda frame: frame.to_csv(index=False, float_format="{:,.2f}".format),
    "tabs": lambda frame: frame.to_csv(index=False, sep="\t", na_rep="?"),
    "BOM and CRLF": lambda frame: "\ufeff" + frame.to_csv(index=False, lineterminator="\r\n", na_rep="NA"),
    "blank rows": lambda frame: frame.to_csv(index=False).replace("\n", "\n\n,,,,\n  \n", 3),
    "title": lambda frame: "Outcome,,,,\n# exported 2024, by site\n\n" + frame.to_csv(index=False),
    "header": lambda frame: frame.rename(columns=lambda name: f" {name.upper()} ").to_csv(index=False),
    "trailing separator": lambda frame: frame.to_csv(index=False).replace("\n", ",\n"),
    "split accent": lambda frame: frame.to_csv(index=False).replace("ü", "u\u0308", 20),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_as_people_save_it_equals_the_clean_one(frame, read, way):
    assert read(SAVED[way](frame)).fingerprint == read(frame.to_csv(index=False)).fingerprint


def test_parquet_equals_csv(frame, read, load, tmp_path, roles):
    frame.astype({"ward": "category"}).set_axis(range(400, 0, -2)).to_parquet(tmp_path / "t.parquet", index=True)
    assert load("t.parquet", **roles).fingerprint == read(frame.to_csv(index=False)).fingerprint


def test_names_stay_as_written_and_every_row_is_used(frame, read):
    split = read(frame.to_csv(index=False))
    assert [split.classes[label] for label in split.labels] == frame["Outcome"].tolist()
    sites = [set(frame["site id"][split.clients[client]]) for client in range(len(split.clients))]
    assert sorted(map(tuple, sites)) == [("007",), ("7",), ("north/2",)]
    used = np.concatenate([split.clients.rows, split.reference, split.candidates, split.test])
    assert sorted(used) == list(range(200))
    assert split.features.shape == (200, 5)
    assert "'None' is a class" in split.notes[0].quoting and "dose (" in split.notes[1].text


def test_nothing_is_fitted_on_rows_outside_the_reference_share(frame, read):
    frame["Outcome"] = frame["age"] / 7
    before = read(frame.to_csv(index=False))
    others = np.setdiff1d(np.arange(200), before.reference)[::2]
    frame.loc[others, ["age", "dose", "ward", "Outcome"]] = [10**6, -5.0, "rare disease", 99.5]
    after = read(frame.to_csv(index=False))
    untouched = np.setdiff1d(np.arange(200), others)
    assert np.array_equal(before.features[untouched], after.features[untouched])
    assert np.array_equal(before.labels[untouched], after.labels[untouched])
    assert not after.features[others, 2:].any()
    assert after.features[after.reference, 0].std() == pytest.approx(1)
    assert after.classes is None and after.labels[after.reference].mean() == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    ("column", "cell", "words"),
    [
        ("age", "about 40", "'about 40' is not a plain number.*data.text_columns"),
        ("age", "inf", "too large"),
        ("Outcome", "", "a blank is no label"),
        ("site id", "", "a blank names no client"),
    ],
)
def test_a_bad_cell_is_named(frame, read, column, cell, words):
    frame = frame.astype(object)
    frame.loc[10, column] = cell
    with pytest.raises(InputError, match=f"table.csv, row 14, column '{column}': .*{words}"):
        read("Title\n\n" + frame.to_csv(index=False))


@pytest.mark.parametrize(
    ("change", "keys", "words"),
    [
        ({}, {"label_column": "outcom"}, "Set data.label_column.*Did you mean 'Outcome'"),
        ({}, {"drop_columns": ["weight"]}, "no column 'weight'.*data.drop_columns"),
        ({}, {"drop_columns": ["age", "dose", "ward"]}, "no column left"),
        ({}, {"classes": 0}, "regression needs numbers"),
        ({"Outcome": "well"}, {}, "one class only"),
        ({"Outcome": range(200)}, {}, '200 classes in 200 rows.*"linear"'),
        ({"Outcome": [0, 1] * 99 + [1, "NA"]}, {}, "row 201.*is no label"),
        ({"age": ["40 kg", "$3"] * 100}, {}, "not a plain number"),
        ({"site id": range(200)}, {}, "Each client keeps a row"),
        ({"site id": ["a"] * 199 + ["Total"]}, {}, "row 201.*totals"),
        ({"": 1}, {}, "column 6 has values and no name"),
    ],
)
def test_a_bad_column_is_named(frame, read, change, keys, words):
    with pytest.raises(InputError, match=words):
        read(frame.assign(**change).to_csv(index=False), **keys)


def test_an_ambiguous_mark_is_asked_for_unless_another_column_tells(frame, read):
    frame["age"] = [f"1.{age:03}" for age in frame["age"]]
    assert read(frame.to_csv(index=False, sep=";", decimal=","), scale="none").features[:, 0].min() >= 1020
    text = frame.drop(columns="dose").to_csv(index=False, sep=";")
    with pytest.raises(InputError, match=r"row 2 .*'age'.*data\.decimal"):
        read(text)
    assert read(text, decimal=".", scale="none").features[:, 0].max() < 2


def test_spellings_that_may_mean_the_same_are_pointed_out(frame, read):
    frame.loc[150, "ward"] = "West."
    assert "Column 'ward' has both 'west' and 'West.'" in read(frame.to_csv(index=False)).notes[1].quoting


def test_notes_quote_the_data_only_on_request(frame, read):
    frame.loc[150, ["ward", "site id", "Outcome"]] = ["West.", "NORTH/2", "Well"]
    notes = read(frame.to_csv(index=False), text_columns=["site id", "Outcome"]).notes
    passed_on, quoting = (" ".join(note.worded(show) for note in notes) for show in (False, True))
    for value in ("West.", "NORTH/2", "Well", "None"):
        assert value in quoting and value not in passed_on
    assert "'ward'" in passed_on


def test_notes_do_not_name_columns_after_a_row_of_data(frame, read):
    text = frame[["Outcome", "age", "ward"]].assign(ward="oncology").to_csv(index=False, header=False)
    note = read(text, label_column=frame["Outcome"][0], client_column=None, clients=2).notes[-1]
    assert note.text.endswith(": #3 (1).") and note.quoting.endswith(": oncology (1).")


def test_dates_with_points_are_text(frame, read):
    split = read(frame.assign(day=["01.02.2024", "13.02.2024"] * 100).to_csv(index=False))
    assert "day (2)" in split.notes[-1].text


def test_a_header_may_be_longer_than_any_field(frame, read):
    wide = pd.DataFrame(0, frame.index, [f"{index:x>1000}" for index in range(150)])
    assert read(frame.join(wide).to_csv(index=False)).features.shape[1] == 155


def test_a_table_too_large_for_the_machine_is_refused(frame, read, monkeypatch):
    monkeypatch.setattr(limits, "_machine_memory", lambda: 10_000)
    with pytest.raises(InputError, match=r"table\.csv needs at least"):
        read(frame.to_csv(index=False))


def test_text_columns_are_categories(frame, read):
    text = frame.assign(age=frame["age"] % 4).to_csv(index=False)
    assert read(text, text_columns=["age"]).features.shape[1] == read(text).features.shape[1] + 3


def test_purchase_100_needs_no_keys_and_other_bare_tables_one(tmp_path, load):
    bits = np.random.default_rng(0).integers(2, size=(60, 600))
    table = np.column_stack([np.arange(60) % 10 + 1, bits])
    np.savetxt(tmp_path / "dataset_purchase", table, "%d", ",")
    split = load("dataset_purchase", clients=2, reference=0.6)
    assert np.array_equal(split.features, bits) and np.array_equal(split.labels, np.arange(60) % 10)

    np.savetxt(tmp_path / "bare.csv", table[:, :5], "%d", ",")
    with pytest.raises(InputError, match=r"data\.header = false"):
        load("bare.csv", clients=2)
    with pytest.raises(InputError, match=r"row 1 holds numbers.*data\.header = false"):
        load("bare.csv", clients=2, label_column="1")
    assert load("bare.csv", clients=2, header=False, label_column="5").classes == ("0", "1")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('site,"sex\n(m/f)",label\n' + "a,m,yes\nb,f,no\n" * 20, "row 1: the name 'sex.*line break"),
        (("site,sex,label\n" + "a,m,yes\nb,f,no\n" * 20) * 2, "row 42.* repeats the header"),
    ],
)
def test_a_wrapped_or_repeated_header_is_named(tmp_path, load, text, words):
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(InputError, match=words):
        load("table.csv", client_column="site")
