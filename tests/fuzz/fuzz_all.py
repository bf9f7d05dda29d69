"""Fuzz the parsers: `python tests/fuzz/fuzz_all.py [--seconds 600] [TARGET ...]`. Exits 1 on a find.

A run goes on after a find, and keeps the shortest input for each place that failed.
"""

import argparse
import importlib
import random
import re
import subprocess
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import atheris

sys.path[0] = str(Path(__file__).parents[1])
TARGETS = ("sql", "ledger", "wire", "login")


def shop_catalog():
    from support import database

    from sqlgate.catalog.reader import read_catalog
    from sqlgate.demo.postgres import throwaway_postgres
    from sqlgate.wire.conninfo import Upstream

    with throwaway_postgres(database.find_bin_dir(), settings=database.SETTINGS, hba=database.HBA) as server:
        database.load_template(server)
        return read_catalog(Upstream.parse(database.Shop(server, database.TEMPLATE).url))


def fuzz(name, folder, seconds):
    with atheris.instrument_imports(include=["sqlgate"]):
        module = importlib.import_module(f"fuzz.fuzz_{name}")
    target = module.Target(shop_catalog() if name == "sql" else folder)
    (corpus := folder / "corpus").mkdir()
    for number, seed in enumerate(target.seeds):
        (corpus / str(number)).write_bytes(seed)

    def check(data):
        try:
            target.check(data)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            gist = "-".join(re.findall("[A-Za-z]+", str(error).partition("\n")[0])[:2])[:30]
            find = folder / f"find-{type(error).__name__}-{Path(place.filename).stem}-{place.lineno}-{gist}"
            if not find.exists() or len(data) < find.stat().st_size:
                find.write_bytes(data)
                find.with_suffix(".txt").write_text(traceback.format_exc())

    def mutate(data, longest, seed):
        if hasattr(target, "mutate") and seed % 4:
            return target.mutate(data, random.Random(seed))[:longest]
        return atheris.Mutate(data, longest)

    options = [f"-max_total_time={seconds}", "-timeout=60", "-max_len=2048", "-print_final_stats=1"]
    atheris.Setup([name, str(corpus), f"-artifact_prefix={folder}/find-", *options], check, custom_mutator=mutate)
    atheris.Fuzz()


def supervise(name, root, seconds):
    """Each target has a process to itself, since libFuzzer ends it."""
    (folder := root / name).mkdir()
    with (folder / "log").open("w") as log:
        command = [sys.executable, __file__, name, f"--seconds={seconds}", f"--only-in={folder}"]
        code = subprocess.run(command, stdout=log, stderr=log).returncode
    runs = [line for line in (folder / "log").read_text(errors="replace").splitlines() if line.startswith("Done ")]
    finds = [path.name for path in folder.glob("find-*") if not path.suffix]
    print(f"{name}: {runs[0] if runs else f'exit code {code}'}; finds: {finds}; see {folder}", flush=True)
    return bool(code or finds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=TARGETS, help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--only-in", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.only_in:
        fuzz(*given.targets, given.only_in, given.seconds)
    root = Path(tempfile.mkdtemp(prefix="sqlgate-fuzz-"))
    with ThreadPoolExecutor(2) as pool:
        sys.exit(any(list(pool.map(lambda name: supervise(name, root, given.seconds), given.targets))))
