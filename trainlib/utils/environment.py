"""What a run was started with: its command, the commit of its code, and its packages."""

import shlex
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any

from trainlib.utils.redaction import redacted, without_short_options_values

_GIT_SECONDS = 5.0


def environment() -> dict[str, Any]:
    return {"command": _command(), "git": _git(), "packages": _packages()}


def _command() -> str:
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    program = ["-m", spec.name.removesuffix(".__main__")] if spec else sys.argv[:1]
    arguments = without_short_options_values(list(map(str, sys.argv[1:])))
    return shlex.join(redacted(["python", *map(str, program), *arguments]))


def _packages() -> dict[str, str]:
    """Return the versions of those that are imported. To ask the installer would take seconds."""
    found = {}
    for name in sorted(name for name in list(sys.modules) if "." not in name):
        # Not `getattr`, which a lazy module answers with an import or a warning.
        version = getattr(sys.modules.get(name), "__dict__", {}).get("__version__")
        if isinstance(version, str) and name[0] != "_" and name not in sys.stdlib_module_names:
            found[name] = str(version)
    return found


def _git() -> dict[str, Any] | None:
    """Describe the repository of the script, or in a notebook that of the current directory."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    try:
        if script is not None and (file := Path(script).resolve()).is_file():
            is_installed = "site-packages" in file.parts or file.is_relative_to(sys.prefix)
            if not is_installed:
                return _git_of_script(file)
        return _git_in(Path.cwd(), None)
    except OSError:  # There is no git, or no current directory.
        return None


@cache
def _git_of_script(file: Path) -> dict[str, Any] | None:
    """Ask only once, since a later commit does not change the code that is running."""
    return _git_in(file.parent, file)


def _git_in(directory: Path, script: Path | None) -> dict[str, Any] | None:
    def output(*arguments: str) -> str | None:
        command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", *arguments]
        try:
            done = subprocess.run(
                command, cwd=directory, capture_output=True, timeout=_GIT_SECONDS, check=True
            )
        except subprocess.SubprocessError:
            return None
        return done.stdout.decode(errors="replace").strip()

    if not any((each / ".git").exists() for each in (directory, *directory.parents)):
        return None
    if (commit := output("rev-parse", "HEAD")) is None:
        return None
    # Other files that git does not track, such as checkpoints, leave the commit as it is.
    changes = output("status", "--porcelain", "--untracked-files=no")
    if script is not None and output("ls-files", "--", script.name) == "":
        return {"commit": commit, "dirty": True}
    return {"commit": commit, "dirty": None if changes is None else bool(changes)}
