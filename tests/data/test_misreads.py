"""Tables that could be read without complaint, and wrongly."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsemi.core.errors import InputError
from fedsemi.data.table import from_cells
from fedsemi.data.totals import refuse_sums


@pytest.mark.parametrize(
    "form",
    [
        *("{}lb", "{}.5lb", "{}mmHg", "{}V", "{} mg/dL", "{}m2", "{} years old", "{}°C", "{}%", "({})", "<{}"),
        *("{}.5 mL/min/1.73m2", "{}.5 x10^9/L", "{}.5 ± 0.5", "[{}.5]", "np.float64({}.5)"),
        *("USD {}", "USD{}", "EUR -{},50", "{}CHF", "R$ {}", "US${}", "Rs. {}", "XOF {}.00", "-€{}"),
    ],
)
def test_numbers_with_a_unit_are_named(frame, read, form):
    with pytest.raises(InputError, match=r"row 2 .*'age'.*not a plain number"):
        read(frame.assign(age=frame["age"].map(form.format)).to_csv(index=False))


@pytest.mark.parametrize(
    "codes",
    [
        ["B12", "B6", "C3"],
        ["E11.9", "I10", "J45.20"],
        ["12B", "3A", "7C"],
        ["1st", "2nd", "3rd"],
        ["PAL0708", "PAL0809", "N1A1"],
        ["Ward 3", "Ward 12", "ICU 1"],
        ["18-25", "26-64", "65+"],
        ["08:30", "12:00", "2024-01-31"],
        ["yes", "no", "unknown"],
        ["A", "B", "0"],
    ],
)
def test_codes_stay_categories(frame, read, codes):
    assert "code (3)" in read(frame.assign(code=np.resize(codes, 200)).to_csv(index=False)).notes[-1].text


@pytest.mark.parametrize("word", ["\\N", "unknown", "Missing"])
def test_a_word_for_missing_is_a_blank_however_common(frame, read, word):
    frame.loc[:140, "dose"] = np.nan
    assert read(frame.to_csv(index=False, na_rep=word)).fingerprint == read(frame.to_csv(index=False)).fingerprint


def test_any_other_common_word_among_numbers_is_named(frame, read):
    frame.loc[:170, "dose"] = np.nan
    with pytest.raises(InputError, match=r"row 2 .*'dose': 'not weighed'"):
        read(frame.to_csv(index=False, na_rep="not weighed"))


@pytest.mark.parametrize("name", ["All", "Gesamt", "7", ""])
@pytest.mark.parametrize("place", [0, 90, 200])
def test_a_row_of_sums_is_named_whatever_it_is_called(frame, read, name, place):
    sums = pd.DataFrame([[name, frame["age"].mean(), round(frame["dose"].sum()), "west", "ill"]], columns=frame.columns)
    with pytest.raises(InputError, match=f"row {place + 2} holds the totals"):
        read(pd.concat([frame[:place], sums, frame[place:]]).to_csv(index=False))


@pytest.mark.parametrize(("name", "place"), [("Average", 199), ("north Total", 50), ("Subtotal", 50)])
def test_means_and_subtotals_are_known_by_name(frame, read, name, place):
    frame.loc[place, "site id"] = name
    with pytest.raises(InputError, match=f"row {place + 2}.*totals"):
        read(frame.to_csv(index=False))


def test_a_client_called_total_and_an_outlier_are_records(frame, read):
    frame["site id"] = ["Shell", "Total"] * 100
    frame.loc[199, "age"] = 99999
    assert len(read(frame.to_csv(index=False)).clients) == 2


def test_random_columns_seldom_pass_for_sums():
    rng = np.random.default_rng(0)
    draws = [
        lambda: rng.normal(size=40),
        lambda: rng.choice([-1.0, 1.0], 40),
        lambda: rng.integers(-3, 4, 40).astype(float),
        lambda: rng.poisson(0.3, 40).astype(float),
        lambda: rng.lognormal(0, 1, 40).round(),
    ]
    table, refused = from_cells("t", ["a"], [[1] * 40], range(40)), 0
    for draw in draws * 400:
        try:
            refuse_sums(table, {0: draw()})
        except InputError:
            refused += 1
    assert refused <= 2


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(0.01, 1e6), min_size=8, max_size=30), st.integers(0, 8))
def test_the_sum_of_any_amounts_is_found(amounts, place):
    values = np.insert(amounts, place, sum(amounts))
    with pytest.raises(InputError, match=f"row {place} holds"):
        refuse_sums(from_cells("t", ["a"], [values.tolist()], range(len(values))), {0: values})


@pytest.mark.parametrize(("column", "slip"), [("Outcome", "ILL"), ("Outcome", "well."), ("site id", "North/2")])
def test_a_slip_in_spelling_makes_no_new_class_or_client(frame, read, column, slip):
    frame.loc[5, column] = slip
    with pytest.raises(InputError, match=f"row 7, column '{column}': '{slip}' looks like"):
        read(frame.to_csv(index=False))
    split = read(frame.to_csv(index=False), text_columns=[column])
    assert len(split.classes) + len(split.clients) == 7


def test_one_fraction_among_classes_is_named(frame, read, tmp_path, load):
    frame["Outcome"] = np.arange(200.0) % 2
    frame.loc[30, "Outcome"] = 0.5
    with pytest.raises(InputError, match=r"row 32, column 'Outcome': '0.5' is a fraction among classes"):
        read(frame.to_csv(index=False))
    assert read(frame.to_csv(index=False), classes=0).classes is None
    assert read(frame.assign(Outcome=np.arange(200) % 9 / 2).to_csv(index=False)).classes is None

    np.savez(tmp_path / "a.npz", x=frame["age"], y=frame["Outcome"])
    with pytest.raises(InputError, match=r"row 30 .*0\.5, is a fraction among classes"):
        load("a.npz")
