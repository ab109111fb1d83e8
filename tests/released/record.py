"""Writes samples.tar.xz, with the files that release 0.1 (commit aba6af9) stored.

Later code must open these files, so they are never regenerated. The script is kept to show how they were made, and
refuses to replace them. Their keys protect nothing. With that release installed, it was run as:

    python -m tests.released.record
"""

import io
import json
import lzma
import shutil
import subprocess
import tarfile
import tempfile
from functools import cache, partial
from pathlib import Path

import securefed as sf
from securefed import deploy
from tests.released.scenarios import (
    BACKENDS,
    COLUMNS,
    FOUR_SITES,
    LIKE,
    SITES,
    BareParties,
    Folder,
    findings,
    made_up_tables,
    studies_with_options,
)

RELEASE = "aba6af9"
HERE = Path(__file__).parent


def main():
    package = Path(sf.__file__).parent
    if subprocess.run(["git", "diff", "--quiet", RELEASE, "--", ".", "../pyproject.toml"], cwd=package).returncode:
        raise SystemExit(f"the securefed that was imported is not that of {RELEASE}")
    with tempfile.TemporaryDirectory() as scratch, (HERE / "samples.tar.xz").open("xb") as file:
        file.write(record_samples(Path(scratch)))


def record_samples(scratch):
    root = scratch / "samples"

    def new(backend="shamir", **settings):
        return set_up(Path(tempfile.mkdtemp(dir=scratch)), backend, **settings)

    for backend in BACKENDS:
        record_stops(new(backend), "discovery", root / "folder" / f"discovery-{backend}")
        record_bare(new(backend, values=True, max_sums=1).path, root / "bare" / backend)
    record_stops(new(values=True), "values", root / "folder" / "values-shamir")
    record_stops(new(), "adjusted", root / "folder" / "adjusted-shamir", every=4)
    record_stops(new(methods=["vote"]), "vote", root / "folder" / "vote-shamir", every=10)
    record_guards(new, root / "guards")
    record_studies(root / "studies")
    record_results(root / "results")
    return archive(root)


@cache
def keys_of(name, backend=None):
    """The same keys throughout, so that they are stored once."""
    return sf.PrivateKeys.generate(name, backend and small(backend))


def small(backend):
    return sf.load_backend(backend, **({"key_bits": 2048} if backend == "paillier" else {}))


def set_up(path, backend, sites=SITES, values=False, **settings):
    vault = keys_of("vault", backend) if small(backend).holders == "key holder" else None
    for keys in filter(None, [*map(keys_of, [*sites, "hub"]), vault]):
        keys.save(path / f"{keys.name}.key")
    parties = [keys_of(site).public for site in sites], keys_of("hub").public, vault and vault.public
    make = sf.Study if values else partial(deploy.causal_study, columns=COLUMNS)
    make(*parties, backend=small(backend), **settings).save(path / "study.json")
    (path / "exchange").mkdir()
    folder = Folder(path)
    folder.approve()
    folder.write_tables({} if values else made_up_tables(sites))
    return folder


def snapshot(folder, target):
    shutil.copytree(folder.path, target, ignore=shutil.ignore_patterns("*.lock"))
    books = {name: folder.book(name) for name in folder.parties}
    write_json(target / "expected.json", {"hash": folder.study.hash.hex(), "books": books})


def expect(target, **facts):
    write_json(target / "expected.json", json.loads((target / "expected.json").read_bytes()) | facts)


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1), encoding="utf-8")


def record_stops(folder, analysis, target, every=1):
    stops = []

    def stop(name):
        stops.append(target / f"{len(stops):02}-{name}")
        snapshot(folder, stops[-1])

    stop("approved")
    while (result := folder.coordinate(analysis)) is None:
        stop("asked")
        before = folder.book("north")
        folder.serve(["north"])
        if folder.book("north") != before:  # else the round is the key holder's
            stop("one-answered")
        folder.serve()
        stop("all-answered")
    for number, path in enumerate(stops):
        expect(path, analysis=analysis, findings=findings(result), uploads=folder.uploads())
        if every > 1 and number % every != 2 and number != len(stops) - 1:
            shutil.rmtree(path)
    if every == 1:
        # To run it once more is a second analysis, for which the sites may upload as often again.
        stop("finished")
        twice = {site: 2 * count for site, count in folder.uploads().items()}
        expect(stops[-1], analysis=analysis, findings=findings(result), uploads=twice)


def record_bare(path, target):
    bare, stops = BareParties(path), []
    bare.in_flight = list(bare.hub.ask(LIKE, weighted=True).items())
    while not stops or bare.step():
        stops.append(target / f"{len(stops):02}")
        shutil.copytree(path, stops[-1], ignore=shutil.ignore_patterns("*.lock", "*.ledger", "exchange"))
        bare.save(stops[-1])
    for stop in stops:
        write_json(stop / "expected.json", {"hash": bare.study.hash.hex(), "findings": findings(bare.hub.total)})


def record_guards(new, target):
    for name, analysis, settings in (
        ("four-sites-discovery", "discovery", {"sites": FOUR_SITES}),
        ("four-sites-values", "values", {"sites": FOUR_SITES, "values": True}),
        ("no-sum-left", "discovery", {"max_sums": 2}),
        ("one-sum-left", "discovery", {"max_sums": 3}),
    ):
        (folder := new(**settings)).finish(analysis)
        snapshot(folder, target / name)

    # The first study is spent. The second has fewer sites, was approved for that, and has just begun.
    (first := new(sites=FOUR_SITES, max_sums=2)).finish("discovery")
    (first.path / "study.json").rename(first.path / "first.json")
    deploy.causal_study(first.study.sites[:3], first.study.coordinator, columns=COLUMNS).save(first.path / "study.json")
    (second := Folder(first.path)).approve(new_cohort=True)
    second.coordinate("discovery")
    second.serve(["north"])
    snapshot(second, target / "two-studies")
    result = second.finish("discovery")
    expect(target / "two-studies", analysis="discovery", findings=findings(result), uploads=second.uploads())


def record_studies(target):
    target.mkdir()
    parties = [*map(keys_of, [*FOUR_SITES, "hub"]), keys_of("vault", "paillier")]
    for keys in parties:
        keys.save(target / f"{keys.name}.key")
        keys.public.save(target / f"{keys.name}.pub")
    studies = {}
    for name, make in studies_with_options({keys.name: keys.public for keys in parties}).items():
        (study := make()).save(target / f"{name}.json")
        studies[name] = {"hash": study.hash.hex(), "fingerprint": study.fingerprint}
    write_json(target / "expected.json", {"studies": studies, "keys": {k.name: k.public.fingerprint for k in parties}})


def record_results(target):
    target.mkdir()
    tables = made_up_tables()
    effects = partial(sf.fed_ece, tables, ["dose", "bp"], ["age", "bp"])
    results = {
        **{f"discovery-{method}": sf.fed_ishc(tables, method=method) for method in ("tensor", "ishc", "hc")},
        **{f"effects-{method}": effects(method=method) for method in ("score", "pc", "vote")},
        "effects-given-graph": effects(graph=[("age", "dose"), ("age", "bp"), ("dose", "bp")], estimator="local"),
        "effects-adjusted": sf.fed_ece(tables, "dose", "bp", adjustment_set=["age"], confidence=0.9),
    }
    for name, result in results.items():
        result.save(target / f"{name}.json")


def archive(root):
    """Store no owner or time. Stops share most of their bytes, which a dictionary that spans them all keeps once."""
    with tarfile.open(fileobj=(plain := io.BytesIO()), mode="w") as tar:
        for path in sorted(filter(Path.is_file, root.rglob("*"))):
            member = tarfile.TarInfo(path.relative_to(root).as_posix())
            member.size = path.stat().st_size
            tar.addfile(member, io.BytesIO(path.read_bytes()))
    return lzma.compress(plain.getvalue(), preset=9)


if __name__ == "__main__":
    main()
