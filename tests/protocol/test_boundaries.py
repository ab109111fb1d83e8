"""The protocol knows nothing of tables, and the migrations agree with the protocol's present layouts."""

import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

import securefed as sf
from securefed.migrations import states as converted
from securefed.protocol.coordinator.state import CoordinatorState, PartState, SavedPart
from securefed.protocol.holder import HolderState, RunProgress
from securefed.protocol.question import Question
from securefed.protocol.study import BaseStudy

PACKAGE = Path(sf.__file__).parent
TABLE_WORDS = re.compile(
    r"(?<![a-z])(tables?|columns?|schemas?|rows|cells?|patients?|outliers?|flow|tails|"
    r"(?:un)?blur[a-z]*|(?:un)?screen[a-z]*|trimm[a-z]*)(?![a-z])",
    re.IGNORECASE,
)
# The stored records that keep fields for tables. `protocol/__init__.py` lists those fields.
STORED_FIELDS = {
    "protocol/__init__.py": {"tables", "table", "columns", "schema", "rows", "patient"},
    "protocol/study_file.py": {"columns", "schema", "rows", "patient"},
    "protocol/history.py": {"table", "columns", "rows", "unblurred"},
    "protocol/released.py": {"tables", "columns"},
}
ALLOWED = STORED_FIELDS | {"aggregator/per_site.py": {"columns"}}  # by which it recognises a DataFrame

KEYS = {name: sf.PrivateKeys.generate(name).public for name in ["a", "b", "c", "hub"]}
PARTIES = [KEYS[name] for name in "abc"], KEYS["hub"]


def test_the_protocol_and_the_aggregator_have_no_words_for_tables():
    found = {}
    for path in [*PACKAGE.glob("protocol/**/*.py"), *PACKAGE.glob("aggregator/**/*.py")]:
        if words := {word.lower() for word in TABLE_WORDS.findall(path.read_text(encoding="utf-8"))}:
            found[path.relative_to(PACKAGE).as_posix()] = words
    assert found == ALLOWED


def test_a_study_of_tables_is_made_without_pandas():
    program = (
        "import sys, securefed as sf\n"
        "a, b, c, hub = (sf.PrivateKeys.generate(name).public for name in 'abch')\n"
        "sf.Study([a, b, c], hub, columns=dict.fromkeys('abc', ['age']), schema={'age': {'unit': 'years'}}).hash\n"
        "assert 'pandas' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_protocols_study_and_the_public_study_store_arrays_alike():
    base, public = BaseStudy(*PARTIES), sf.Study(*PARTIES)
    assert (base.hash, base.to_json()) == (public.hash, public.to_json())
    assert sf.Study.of(base).hash == pickle.loads(pickle.dumps(base)).hash == public.hash


@pytest.mark.parametrize("settings", [{"columns": dict.fromkeys("abc", ("age",))}, {"rules": sf.Rules(min_rows=20)}])
def test_the_protocols_study_never_drops_settings_that_it_cannot_read(settings):
    study = sf.Study(*PARTIES, **settings)
    assert pickle.loads(pickle.dumps(study)).hash == study.hash
    with pytest.raises(sf.StudyError, match=r"only securefed\.Study"):
        BaseStudy.from_json(study.to_json())


@pytest.mark.parametrize("present", [Question, PartState, CoordinatorState, SavedPart, RunProgress, HolderState])
def test_a_converted_state_has_its_fields_in_the_present_order(present):
    fields = getattr(converted, present.__name__).__struct_fields__
    assert fields == present.__struct_fields__[: len(fields)]


def test_an_aggregators_study_serves_wherever_a_study_does():
    privacy = sf.Privacy(1, 1e-6, sensitivity=1)
    own = sf.SecureAggregator(list("abc"), privacy=privacy).study
    loaded = sf.Study.from_json(own.to_json())
    assert loaded.hash == own.hash
    assert str(sf.forecast_noise(privacy, own)) == str(sf.forecast_noise(privacy, loaded))
