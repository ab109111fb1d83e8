"""Terms and filters: they mean what pandas and patsy make of them, read back as written, and are never evaluated."""

from contextlib import suppress

import numpy as np
import pandas as pd
import patsy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import securefed as sf
from securefed.tables.expressions.filters import parse_filter
from securefed.tables.expressions.syntax import level_text, name_text
from securefed.tables.expressions.terms import parse_term, variable_name

WARDS = ["ICU", "a b", "it's"]
SCHEMA = sf.Schema({"ward": {"kind": "category", "levels": WARDS}, "sex": {"kind": "binary", "levels": ["F", "M"]}})
_GENERATOR = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "age": _GENERATOR.integers(1, 9, 300) * 1.0,
        "blood pressure": _GENERATOR.integers(1, 9, 300) * 1.0,
        "ward": _GENERATOR.integers(0, 3, 300) * 1.0,
        "sex": _GENERATOR.integers(0, 2, 300) * 1.0,
    }
)
TABLE = TABLE.mask(_GENERATOR.random(TABLE.shape) < 0.1)
COLUMNS = list(TABLE)


def column(name):
    return TABLE[name].to_numpy()


def values(term):
    return np.column_stack([each.values(column) for each in parse_term(term, COLUMNS, SCHEMA)])


def filters():
    """Draw a filter's text together with its truth, in pandas' own logic of missing values."""
    table = TABLE.astype("Float64")
    compare = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}

    def with_number(name, symbol, number):
        return f"`{name}` {symbol} {number}", getattr(table[name], compare[symbol])(number)

    def among(levels):
        truth = table["ward"].isin([WARDS.index(level) for level in levels]).mask(table["ward"].isna())
        return f"WARD in [{', '.join(map(level_text, levels))}]", truth

    leaves = st.one_of(
        st.builds(with_number, st.sampled_from(COLUMNS[:2]), st.sampled_from(list(compare)), st.integers(-1, 9)),
        st.builds(among, st.lists(st.sampled_from(WARDS), min_size=1, max_size=2)),
        st.just(("age >= `blood pressure`", table["age"] >= table["blood pressure"])),
        st.just(("2 < age <= 6", (table["age"] > 2) & (table["age"] <= 6))),
        st.just(("sex = m", table["sex"] == 1)),
    )
    return st.recursive(
        leaves,
        lambda parts: st.one_of(
            st.builds(lambda a, b: (f"({a[0]}) and ({b[0]})", a[1] & b[1]), parts, parts),
            st.builds(lambda a, b: (f"({a[0]}) | ({b[0]})", a[1] | b[1]), parts, parts),
            st.builds(lambda a: (f"NOT ({a[0]})", ~a[1]), parts),
        ),
        max_leaves=5,
    )


@given(filters())
def test_a_filter_has_the_logic_of_missing_values_and_reads_back(drawn):
    text, truth = drawn
    parsed = parse_filter(text, COLUMNS, SCHEMA)
    assert parsed.truth(column).tolist() == truth.astype("Float64").fillna(0.5).tolist()
    again = parse_filter(str(parsed), COLUMNS, SCHEMA)
    assert again.truth(column).tolist() == parsed.truth(column).tolist()
    assert str(parse_filter(str(again), COLUMNS, SCHEMA)) == str(again) == str(parsed)


PIECES = ["age", "ward", "sex", "log", "cut", "merge", "spline", "1", "2.5", "1e999", "'ICU'", "`", "in", "not", "and"]


@settings(max_examples=600)
@given(st.one_of(st.text(max_size=20), st.lists(st.sampled_from([*PIECES, *"()[],:^+-<=>"]), max_size=9).map(" ".join)))
def test_any_text_is_read_or_refused(text):
    for parse in (parse_filter, parse_term):
        with suppress(sf.InputError):
            assert parse(text, COLUMNS, SCHEMA)


@given(st.text(min_size=1, max_size=8).filter(lambda name: name == name.strip() and name.isprintable()))
def test_any_name_and_level_can_be_written(name):
    schema = sf.Schema({"kind": {"kind": "category", "levels": ["one level", "another one", name]}})
    (derived,) = parse_term(f"log({name_text(name)})", [name], sf.Schema())
    assert derived.sources == (name,)
    (merged,) = parse_term(f"merge(kind, 'one level' + {level_text(name)})", ["kind"], schema)
    assert parse_term(str(merged), ["kind"], schema) == [merged]


@pytest.mark.parametrize(
    "term",
    [
        "LOG( Age )",
        "log(age + 0.5)^2",
        "sqrt(`blood pressure`)",
        "age**-1.5",
        "spline(log(age), 0.5, 1, 2):ward",
        "cut(age, 2.5, 6):sex",
        'merge(ward, icu + "it\'s"):age',
    ],
)
def test_each_derived_column_reads_back_from_its_name(term):
    for derived in parse_term(term, COLUMNS, SCHEMA):
        assert parse_term(variable_name(derived, COLUMNS), COLUMNS, SCHEMA) == [derived]
        is_complete = TABLE[list(derived.sources)].notna().all(axis=1)
        assert np.isfinite(derived.values(column)).tolist() == is_complete.tolist()


def test_a_spline_spans_patsys_natural_spline_and_is_straight_outside():
    ages = np.linspace(2, 7, 50)
    pieces = parse_term("spline(age, 2, 3, 5.5, 7)", COLUMNS, SCHEMA)
    theirs = patsy.dmatrix("cr(x, knots=[3, 5.5], lower_bound=2, upper_bound=7) - 1", {"x": ages})
    assert np.column_stack([piece.at(ages) for piece in pieces]) == pytest.approx(np.asarray(theirs)[:, 1:])
    for piece in pieces:
        for outside in ([-5.0, -1.5, 2], [7.0, 9, 11]):
            assert np.diff(piece.at(np.array(outside)), 2) == pytest.approx(0, abs=1e-12)


def test_bands_include_their_lower_end():
    expected = pd.cut(TABLE["age"], [-np.inf, 3, 6, np.inf], right=False, labels=False)
    np.testing.assert_array_equal(values("cut(age, 3, 6)")[:, 0], expected)


def test_a_product_is_only_the_product():
    np.testing.assert_array_equal(values("sex:age")[:, 0], TABLE["sex"] * TABLE["age"])
    assert values("ward:age").shape == (300, 2)


def test_a_column_that_looks_like_a_term_is_that_column():
    columns = ["age", "age^2"]
    (plain,) = parse_term("AGE^2", columns, sf.Schema())
    (derived,) = parse_term("age ** 2", columns, sf.Schema())
    assert (plain.sources, derived.sources) == (("age^2",), ("age",))
    assert parse_term(variable_name(derived, columns), columns, sf.Schema()) == [derived]


@pytest.mark.parametrize(
    ("parse", "text", "cause"),
    [
        (parse_term, "__import__('os').getcwd()", "cannot be read"),
        (parse_term, "age*sex", "does not include a and b"),
        (parse_term, "log(agee)", "did you mean 'age'"),
        (parse_term, "log(ward)", "has levels"),
        (parse_term, "log(age + -3)", "positive number of one digit"),
        (parse_term, "age^9", "exponent"),
        (parse_term, "cut(age, 6, 3)", "from low to high"),
        (parse_term, "spline(age, 2, 5)", "3 to 7 knots"),
        (parse_term, "merge(ward, ICU + east)", "no level 'east'"),
        (parse_term, "merge(ward, ICU, 'a b')", "join the levels"),
        (parse_term, "merge(age, 1 + 2)", "group it with cut"),
        (parse_term, "log(" * 150 + "age" + ")" * 150, "cannot be read"),
        (parse_term, "log(age^-1 + 0.9)", "cannot be read"),
        (parse_term, "log(age + 0.9)^-1", "whole number"),
        (parse_term, "age^1.001", "multiple of 0.5"),
        (parse_term, "age:sex:ward", "at most 2 factors"),
        (parse_term, "spline(age, 1, 1.00001, 5)", "nearly the same"),
        (parse_term, "age:" * 600, "longer than the limit"),
        (parse_filter, "age + 1 > 3", "cannot be read"),
        (parse_filter, "blood pressure > 3", "backticks"),
        (parse_filter, "ward > 1", "no order"),
        (parse_filter, "ward == 'east'", "its levels are"),
        (parse_filter, "age == 'F'", "read as a number"),
        (parse_filter, "ward == sex", "the same levels"),
        (parse_filter, " or ".join(["age == 1"] * 13), "limit of 12"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_mistake_is_named(parse, text, cause):
    with pytest.raises(sf.InputError, match=cause):
        parse(text, COLUMNS, SCHEMA)
