"""Write the fixtures that are missing. What exists is never replaced.

Run it with a Python that imports the release to be pinned, not the working tree:

    PYTHONPATH=tests GLOO_SOCKET_IFNAME=lo python tests/release/release_record.py
"""

import json
import shutil
import signal
import tempfile
from contextlib import chdir, contextmanager
from pathlib import Path

import release_golden
import release_pickles
import release_sessions
import release_studies
import torch
from release_kit import recorded

import trainlib


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        torch.manual_seed(0)
        yield Path(directory)


def one_per_line(values):
    lines = [f"{json.dumps(k)}: {json.dumps(v, separators=(',', ':'))}" for k, v in values.items()]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def add_missing(path, names, observe):
    values = recorded(path) if path.exists() else {}
    missing = [name for name in names if name not in values]
    for name in missing:
        with scratch():
            values[name] = observe(name)
    if missing:
        path.write_text(one_per_line(values))
        print(f"{path.parent.name}/{path.name}: added {len(missing)}")


def record_session(name, case):
    fixture = release_sessions.fixture_of(name)
    if not fixture.exists():
        with scratch():
            case.write()
            written = Path("chkpt", release_sessions.NAME)
            shutil.copytree(written, fixture, ignore=shutil.ignore_patterns(".lock"))
    add_missing(
        fixture / "ends.json", case.resumes, lambda how: release_sessions.resumed(name, how)
    )


def record_pickle(name):
    if not (release_pickles.DIRECTORY / name).exists():
        release_pickles.save(name)
    return release_pickles.used(name, release_pickles.load(name))


def record_stored(name):
    if not (fixture := release_studies.DIRECTORY / name).exists():
        with scratch() as directory:
            release_studies.CASES[name].write()
            shutil.copytree(directory, fixture, ignore=shutil.ignore_patterns(".lock"))
    return release_studies.used(name)


def main():
    print(f"recording trainlib {trainlib.__version__} from {Path(trainlib.__file__).parent}")
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    golden = release_golden.GOLDEN
    add_missing(release_golden.FILE, golden, lambda name: golden[name]())
    for name, case in release_sessions.CASES.items():
        record_session(name, case)
    release_pickles.DIRECTORY.mkdir(exist_ok=True)
    add_missing(release_pickles.DIRECTORY / "uses.json", release_pickles.PICKLES, record_pickle)
    add_missing(release_studies.DIRECTORY / "uses.json", release_studies.CASES, record_stored)


if __name__ == "__main__":
    main()
