"""A report of several results, as co-authors read it."""

import base64
import html
import re

import pytest

import securefed as sf
from tests.support import trial

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    tables = trial(sites=5)
    tables[4] = tables[4].drop(columns="age")
    odds = {"treatment": "drug", "outcome": "died", "backend": "plaintext", "model": "logistic", "where": "dose > 2"}
    results = [
        sf.fed_describe(tables, "drug", "plaintext", columns=["dose", "sex"]),
        sf.fed_survival(tables, "days", "died", "sex", "plaintext", times=[0, 10, 20]),
        sf.fed_ece(tables, adjustment_set=["age"], **odds),
        sf.fed_ece(tables, adjustment_set=["age", "ward"], **odds),
        sf.fed_ece(tables, adjustment_set=["age"], by="cut(dose, 20)", **odds),
    ]
    path = tmp_path_factory.mktemp("report") / "report.html"
    sf.save_report(results, path)
    return html.unescape(path.read_text("utf-8")), results


def texts_of_pictures(text):
    pictures = (base64.b64decode(data).decode() for data in re.findall(r'base64,([^"]+)', text))
    return [[html.unescape(label) for label in re.findall(r">([^<>]+)</text>", picture)] for picture in pictures]


def test_it_opens_with_the_flow_of_patients_and_each_result_has_its_own_title(page):
    text, results = page
    first, *titles = re.findall(r"<h2>(.*?)</h2>", text)[:6]
    assert first == "Flow of patients"
    assert titles[2:] == [
        "3. drug on died: odds ratio, where dose > 2, adjusted for age",
        "4. drug on died: odds ratio, where dose > 2, adjusted for age, ward",
        "5. drug on died: odds ratio, by cut(dose, 20), where dose > 2, adjusted",
    ]
    odds = results[2]
    cells = "".join(f"<td>{count:,}</td>" for count in (1500, odds.excluded, 0, 300, odds.rows, odds.events))
    assert f"<td>{titles[2]}</td>{cells}" in text


def test_a_repeated_warning_is_given_once(page):
    assert re.findall(r"<li>([^<]*)lacks 'age'", page[0]) == ["In 3, 4 and 5: site '4' "]


def test_the_pictures_have_the_numbers_at_risk_subgroups_in_words_and_a_tick_at_one(page):
    text, results = page
    curves, *forests = texts_of_pictures(text)
    assert {"Number at risk", "sex = F", *(f"{count:,}" for count in results[1].to_frame()["at_risk"])} <= set(curves)
    assert all("1" in forest for forest in forests)
    assert {"dose under 20", "dose 20 or over"} <= set(forests[-1])


def test_names_stay_text_in_curves(tmp_path):
    name = "<b>$x^2$</b>"
    tables = [table.assign(sex=table["sex"].replace("F", name)).rename(columns={"days": "<i>"}) for table in trial()]
    sf.fed_survival(tables, "<i>", "died", "sex", "plaintext").save(tmp_path / "curves.html")
    text = (tmp_path / "curves.html").read_text("utf-8")
    assert not re.search("<[bi]>", text)
    assert f"sex = {name}" in texts_of_pictures(text)[0]
