"""Which rows of linked tables are one patient's."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import securefed as sf
from securefed.analysis.linked import matching
from securefed.tables.link_keys import spelled

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")
ROWS = 60
_generator = np.random.default_rng(0)
X = _generator.normal(size=ROWS)
Y = X + _generator.normal(size=ROWS)
SLOPE = np.polyfit(X, Y, 1)[0]
NUMBERS = np.arange(ROWS) * 7 + 1000


def effect(first, second, **options):
    return sf.fed_ece({"a": first, "b": second}, "x", "y", adjustment_set=[], link="id", **options)


def tables(first=NUMBERS, second=NUMBERS):
    return pd.DataFrame({"id": first, "x": X}), pd.DataFrame({" ID": second, "y": Y}).iloc[::-1]


@given(st.lists(st.dictionaries(st.integers(0, 12).map(str), st.booleans()), min_size=2, max_size=4), st.integers(0, 3))
def test_matching_is_the_intersection_of_sets(sites, fewest):
    sent = [matching.tag_list(matching.tags_of(b"key", site), np.array(list(site.values()), bool)) for site in sites]
    answers, _ = matching.match([tags for tags, _ in sent], fewest)
    usable = set.intersection(*({key for key, is_complete in site.items() if is_complete} for site in sites))
    everyone = list(map(set, sites))
    counts = tuple(map(len, sites)), len(set.union(*everyone)), len(set.intersection(*everyone)), len(usable)
    for site, (_, rows), answer in zip(sites, sent, answers, strict=True):
        assert answer.counts == matching.MatchCounts(*counts)
        assert {list(site)[row] for row in matching.used_rows(answer, rows)} == (
            usable if len(usable) >= fewest else set()
        )


@given(st.integers(0, 10**30), st.integers(0, 3), st.sampled_from(["", ".0", ".00", " ", "\u00a0"]))
def test_every_spelling_of_a_number_is_one_key(number, zeros, ending):
    assert spelled("0" * zeros + str(number) + ending) == str(number)


@pytest.mark.parametrize(("first", "second"), [("A-7", "A7"), ("1.1", "1.10"), ("12E3", "12000"), ("A07", "A7")])
def test_other_differences_count(first, second):
    assert spelled(first) != spelled(second)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (NUMBERS, [str(number) for number in NUMBERS]),
        (NUMBERS.astype(float), [f" {number:07}" for number in NUMBERS]),
        (pd.array(NUMBERS, "Int64"), pd.Categorical([f"{number}.0" for number in NUMBERS])),
        (NUMBERS, [f"{number:,}" for number in NUMBERS]),
        (NUMBERS, [f"{number:,}".replace(",", ".") for number in NUMBERS]),
        (range(1, ROWS + 1), [f"{number:.3f}" for number in range(1, ROWS + 1)]),
        (NUMBERS + 10**17, [str(number + 10**17) for number in NUMBERS]),
        ([f"ab {number}" for number in NUMBERS], [f"AB{number}\u00a0" for number in NUMBERS]),
        ([f"{number}E1" for number in NUMBERS], [f"{number}e1" for number in NUMBERS]),
        ([str(n) if n % 2 else int(n) for n in NUMBERS], [int(n) if n % 3 else f"{n}" for n in NUMBERS]),
    ],
)
@pytest.mark.parametrize("ending", [None, "csv", "xlsx"])
def test_identifiers_match_however_they_are_stored(first, second, ending, tmp_path):
    a, b = tables(first, second)
    if ending:
        a.to_csv(tmp_path / "a.csv", index=False)
        getattr(b, "to_csv" if ending == "csv" else "to_excel")(tmp_path / f"b.{ending}", index=False)
        a, b = tmp_path / "a.csv", tmp_path / f"b.{ending}"
    found = effect(a, b)
    assert found.matched == ROWS
    assert found.effects.effect[0] == pytest.approx(SLOPE, rel=1e-7)


def test_the_identifier_may_be_bytes_or_the_index_or_have_another_name():
    a, b = tables()
    assert effect(a.assign(id=[b"%d" % number for number in NUMBERS]), b).matched == ROWS
    assert effect(a.set_index("id"), b.rename(columns={" ID": "nr"}), rename={"nr": "id"}).matched == ROWS


@pytest.mark.parametrize(
    ("identifier", "message"),
    [
        (None, "site 'a': 'id' is missing on row 5"),
        ("  ", "is missing on row 5"),
        ("Unknown", "is missing on row 5"),
        (-999, "is missing on row 5"),
        (" 01000", "'id' of row 0 is repeated on row 5"),
        (1e17, "row 5 is a number so long"),
        ("1.23457E+15", "row 5 is a number so long"),
    ],
)
def test_an_identifier_that_is_missing_repeated_or_rounded_is_refused(identifier, message):
    with pytest.raises(sf.InputError, match=message):
        effect(*tables([identifier if row == 5 else int(number) for row, number in enumerate(NUMBERS)]))


def test_a_table_without_the_identifier_is_refused():
    a, b = tables()
    with pytest.raises(sf.InputError, match=r"site 'b'.*unknown column 'id'"):
        effect(a, b[["y"]])


def test_a_missing_value_at_one_site_drops_the_patient_at_all_and_is_counted():
    a, b = tables()
    a.loc[:2, "x"] = np.nan
    b.loc[[2, 3], "y"] = np.nan
    b = pd.concat([b.drop([10, 11]), pd.DataFrame({" ID": [1, None], "y": [0.5, None]})], ignore_index=True)
    found, used = effect(a, b), ~np.isin(range(ROWS), [0, 1, 2, 3, 10, 11])
    assert (found.matched, found.dropped, found.rows, found.left_out) == (58, 4, 54, 3)
    assert found.effects.effect[0] == pytest.approx(np.polyfit(X[used], Y[used], 1)[0], rel=1e-7)


def test_missing_values_at_several_sites_may_not_cost_most_patients():
    a, b = tables()
    a.loc[:19, "x"] = np.nan
    b.loc[b.index >= 40, "y"] = np.nan
    with pytest.raises(sf.RefusalError, match="would drop 40 of the 60 matched"):
        effect(a, b)
    assert effect(a, b, max_dropped=1).rows == 20


@pytest.mark.parametrize("shared", [0, 9])
def test_too_few_matches_are_refused(shared):
    with pytest.raises(sf.InputError, match=r"too few matches on 'id'.*60 at a, 60 at b"):
        effect(*tables(second=[number if row < shared else f"P{number}" for row, number in enumerate(NUMBERS)]))


def test_a_low_share_of_matches_is_a_warning():
    found = effect(*tables(second=[number if row < 40 else f"P-{number}" for row, number in enumerate(NUMBERS)]))
    assert any("only 40 of the 60 patients" in warning for warning in found.warnings)


def test_losing_patients_by_their_outcome_is_a_warning_and_losing_them_at_random_is_not():
    generator = np.random.default_rng(1)
    age, x, chance = generator.normal(size=(3, 3000))
    died = age + generator.normal(size=3000) > 1
    hospital = pd.DataFrame({"id": range(3000), "age": age, "x": x})
    registry = pd.DataFrame({"id": range(3000), "y": 1 * died})

    def warnings(kept):
        return sf.fed_ece([hospital, registry[kept]], "x", "y", adjustment_set=["age"], link="id").warnings

    (warning,) = warnings(~died | (chance > 0))
    assert "the analysed patients differ in 'age' from" in warning
    assert not warnings(chance > -1)
