"""Run a script as after `pip install ".[extra]"`: with no package that this would not bring."""

import os
import subprocess
import sys
import tomllib
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]


def installed_by(extra):
    """The distributions, as this environment has them."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    texts = [*project["dependencies"], *project["optional-dependencies"][extra]]
    pending, found = list(map(Requirement, texts)), {}
    while pending:
        wanted = pending.pop()
        for part in ("", *wanted.extras):
            if (key := (canonicalize_name(wanted.name), part)) not in found:
                found[key] = distribution(wanted.name)
                needs = map(Requirement, found[key].requires or [])
                pending += [r for r in needs if not r.marker or r.marker.evaluate({"extra": part})]
    return found.values()


def run_with_only(extra, *arguments):
    """Python, with links to those distributions in place of its own site-packages."""
    site = Path("site").absolute()
    site.mkdir()
    (site / "trainlib").symlink_to(ROOT / "trainlib")
    for each in installed_by(extra):
        for name in {file.parts[0] for file in each.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(each.locate_file(name))
    path = os.pathsep.join(map(str, [site, ROOT / "tests"]))
    command, environment = [sys.executable, "-S", *arguments], {**os.environ, "PYTHONPATH": path}
    return subprocess.run(command, capture_output=True, text=True, env=environment)
