import copy
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import securefed as sf

KEYS = {name: sf.PrivateKeys.generate(name) for name in ["a", "b", "c", "d", "hub"]}
SITES, HUB = [KEYS[name].public for name in "abcd"], KEYS["hub"].public


def test_every_rule_changes_the_hash_and_survives_saving():
    rules = [
        {},
        {"backend": "plaintext"},
        {"backend": sf.load_backend("shamir", threshold=4)},
        {"statistics": {"values": sf.Encoding(bound=1)}},
        {"statistics": {"other": sf.Encoding()}},
        {"min_contributors": 4},
        {"min_sites": 3},
        {"max_message_bytes": 5000},
        {"columns": {name: ["x", "größe"] for name in "abcd"}},
    ]
    studies = [sf.Study(SITES, HUB, **rule) for rule in rules] + [sf.Study(SITES[::-1], HUB)]
    assert len({study.hash for study in studies}) == len(studies)
    for study in studies:
        assert sf.Study.from_json(study.to_json()).hash == study.hash
        as_windows_saves_it = "\ufeff" + json.dumps(json.loads(study.to_json()), sort_keys=True) + "\r\n"
        assert sf.Study.from_json(as_windows_saves_it.encode()).hash == study.hash


def test_the_coordinator_cannot_hold_the_decryption_key():
    vault = sf.PrivateKeys.generate("vault", "ckks").public
    with pytest.raises(sf.StudyError, match="two parties"):
        sf.Study(SITES, vault, vault, backend="ckks")
    with pytest.raises(sf.StudyError, match="same keys"):
        sf.Study(SITES, sf.PublicKeys("hub", vault.identity), vault, backend="ckks")
    with pytest.raises(sf.StudyError, match="only the key holder"):
        sf.Study(SITES, sf.PublicKeys("hub", HUB.identity, vault.backend_key), vault, backend="ckks")


def test_the_key_holder_must_suit_the_backend():
    vault = sf.PrivateKeys.generate("vault", "ckks").public
    for holder, backend, message in [
        (None, "ckks", "needs a"),
        (vault, "shamir", "has no"),
        (vault, "paillier", "3072"),
    ]:
        with pytest.raises(sf.StudyError, match=message):
            sf.Study(SITES, HUB, holder, backend=backend)


def test_the_wrong_kind_or_version_of_file_is_named():
    with pytest.raises(sf.StudyError, match="not a securefed public keys file but a securefed private keys file"):
        sf.PublicKeys.from_json(KEYS["a"].to_json())
    with pytest.raises(sf.StudyError, match="version 2"):
        sf.PublicKeys.from_json(HUB.to_json().replace('"version": 1', '"version": 2'))


def test_secrets_are_not_shown():
    assert repr(KEYS["a"]) == "PrivateKeys(public=PublicKeys(name='a'))"


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=9), inner, max_size=3),
)


@given(st.data(), anything)
def test_an_edited_study_is_refused_or_is_another_study(data, value):
    study = sf.Study(SITES, HUB)
    document = json.loads(study.to_json())
    key = data.draw(st.sampled_from([*document, "extra"]))
    try:
        edited = sf.Study.from_json(json.dumps(document | {key: value}))
    except sf.StudyError:
        return
    assert (edited.hash == study.hash) == (json.loads(edited.to_json()) == document)


def test_a_misspelt_setting_does_not_fall_back_to_its_default():
    with pytest.raises(sf.StudyError, match="bond"):
        sf.Study.from_json(sf.Study(SITES, HUB).to_json().replace('"bound"', '"bond"'))


def test_a_study_and_keys_can_be_copied():
    study = sf.Study(SITES, HUB)
    assert (copy.deepcopy(study).hash, copy.deepcopy(KEYS["a"])) == (study.hash, KEYS["a"])


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: sf.Study(None, HUB),
        lambda: sf.Study(set(SITES), HUB),
        lambda: sf.Study(SITES, KEYS["hub"]),
        lambda: sf.Study(SITES, HUB, statistics=["values"]),
        lambda: sf.Study(SITES, HUB, statistics={}),
        lambda: sf.Study(SITES, HUB, columns=dict.fromkeys("abcd", "dose")),
        lambda: sf.Study.from_json(Path("study.json")),
        lambda: sf.PublicKeys("a", bytes(64)),
        lambda: sf.PublicKeys("a", None),
        lambda: sf.Site("study.json", KEYS["a"]),
        lambda: sf.Site(sf.Study(SITES, HUB), KEYS["a"], state="state.bin"),
        lambda: sf.Study(SITES, HUB, sf.PublicKeys("v", bytes(range(64)), bytes(131072)), backend="ckks"),
        lambda: sf.Study(
            SITES, HUB, sf.PublicKeys("v", bytes(range(64)), b"\xff" * 384 + (1).to_bytes(768)), backend="paillier"
        ),
    ],
)
def test_misuse_is_a_study_error(misuse):
    with pytest.raises(sf.StudyError):
        misuse()


ROOT = Path(__file__).parents[2]
COLUMNS = dict.fromkeys("abc", ("age", "arm"))
OTHER_RULES = sf.Rules(12, 5, None, max_row_share=1, small_sites="refuse", blur=False)
SCHEMA = {"age": {"unit": "years"}, "arm": {"kind": "binary", "levels": ["x", "y"]}}
PRIVACY = sf.Privacy(1, 1e-6, bounds={"age": (0, 99), "arm": (0, 1)})


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "92303fc0fb487650"),
        ({"columns": COLUMNS}, "bfcdea8657faa1a1"),
        ({"columns": COLUMNS, "rules": OTHER_RULES}, "f913fe5af9492e90"),
        ({"columns": COLUMNS, "schema": SCHEMA}, "1f770024cf69b29a"),
        (
            {"columns": COLUMNS, "statistics": {"private moments": sf.Encoding()}, "privacy": PRIVACY},
            "a65c295734218e65",
        ),
    ],
)
def test_a_new_study_has_the_hash_that_ledgers_have_approved(settings, expected):
    stored = json.loads((ROOT / "protocols/messages/vectors.json").read_text())["keys"]
    keys = {name: sf.PrivateKeys.from_json(json.dumps(document)).public for name, document in stored.items()}
    study = sf.Study([keys[name] for name in "abc"], keys["hub"], **settings)
    assert study.hash.hex()[:16] == expected
    assert sf.Study.from_json(study.to_json()).hash == study.hash


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        ("study-1.json", "6b1afe94a4d0ac37"),
        ("version-2/study.json", "929dc2c39757db92"),
        ("trial-2/study.json", "44e07741402c06a9"),
    ],
)
def test_a_converted_study_has_the_hash_that_ledgers_have_approved(sample, expected):
    assert sf.Study.load(ROOT / "tests/formats" / sample).hash.hex()[:16] == expected
