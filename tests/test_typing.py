import json
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
USAGE = ROOT / "tests" / "typing_cases" / "usage.py"
WRONG = {n for n, line in enumerate(USAGE.read_text().splitlines(), 1) if line.endswith("# wrong")}


def output_of(*command):
    done = subprocess.run([sys.executable, "-m", *command, USAGE], cwd=ROOT, capture_output=True)
    assert done.returncode == 1, done
    return done.stdout.decode()


def test_mypy_flags_the_wrong_lines_and_no_others():
    output = output_of("mypy", "--strict")
    assert set(map(int, re.findall(r"usage\.py:(\d+): error", output))) == WRONG, output


def test_pyright_flags_the_wrong_lines_and_no_others():
    output = output_of("pyright", "--outputjson", "--pythonpath", sys.executable)
    found = json.loads(output)["generalDiagnostics"]
    errors = {each["range"]["start"]["line"] + 1 for each in found if each["severity"] == "error"}
    assert errors == WRONG, output
