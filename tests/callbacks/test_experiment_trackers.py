import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import trainlib

from kit.extras import run_with_only
from kit.processes import child_environment


def tracked(library):
    """Checks what every tracker owes, and gives the report and the warnings."""
    # A copy, or ClearML would spend minutes analysing the repository around the script.
    script = shutil.copy(Path(__file__).with_name("offline_trackers.py"), ".")
    done = run_with_only(library, script, library)
    assert done.returncode == 0, done.stderr
    report = json.loads(Path("report.json").read_text())
    assert report["curve"] == [[row["step"], row["val/loss"]] for row in report["history"]]
    assert [value for _, value in report["curve"]] == report["untracked"]
    assert (report["params"]["lr"], report["params"]["seed"]) == ("0.01", "1")
    assert report["params"]["config.model.dropout"] == "0.5"
    assert report["points"] == [[step, pytest.approx(0.01)] for step in (3, 6, 9, 12, 15)]
    assert Path(report["uploaded"]).read_bytes() == Path(report["best"]).read_bytes()
    return report, done.stdout + done.stderr


def test_mlflow():
    report, output = tracked("mlflow")
    assert report["ids"][0] == report["ids"][1]
    assert (report["name"], report["status"], report["crashed"]) == ("s", "FINISHED", "FAILED")
    assert (report["params"]["max_epochs"], report["params"]["max_epochs.from_step_8"]) == (
        "2",
        "4",
    )
    assert report["metrics"]["val/top_1"] == 0.5
    assert report["new_session_is_new_run"]
    assert [step for step, _ in report["after_outage"]] == [0, 4, 8, 12, 16]
    assert report["unreachable"] == 3
    assert report["by_default"] == 4
    assert "MLflowTracker failed" in output
    ids, steps = zip(*report["moves"], strict=True)
    assert [ids.index(each) for each in ids] == [0, 0, 0, 3, 4, 5]
    assert list(steps) == [list(range(0, 4 * epochs + 1, 4)) for epochs in range(1, 7)]
    later = {"summarize_every.from_step_4": "2", "summarize_every.from_step_8": "1"}
    assert report["changed"] == {"summarize_every": "1", **later}
    assert report["odd"] == [1, 2, 3, 4]
    assert "MLflow refuses 'banned'" in output


def test_mlflow_loses_no_row_when_its_server_restarts_or_freezes():
    script = Path(__file__).with_name("mlflow_outages.py")
    done = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, env=child_environment()
    )
    assert done.returncode == 0, done.stderr
    restarted, frozen = json.loads(Path("report.json").read_text()).values()
    assert restarted["curve"] == restarted["history"] and len(restarted["curve"]) == 13
    assert restarted["draws"] == [False]
    assert frozen["saved"] == ["epoch-1", "epoch-2", "epoch-3", "step-14"]
    assert frozen["curve"] == frozen["history"] and len(frozen["curve"]) == 6
    assert frozen["is_same_run"]


def test_wandb():
    report, output = tracked("wandb")
    assert report["ids"][0] == report["ids"][1]
    assert "training goes on" not in output
    assert report["scripts_run"] == {"is_used": True, "lr": 7, "steps": [0, 4, 8, 12, "its own"]}


def test_wandb_starts_a_run_with_all_rows_if_its_own_is_deleted():
    script = Path(__file__).with_name("wandb_server.py")
    done = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, env=child_environment()
    )
    assert done.returncode == 0, done.stderr
    ids, steps = zip(*json.loads(Path("report.json").read_text()), strict=True)
    assert ids[0] == ids[1] != ids[2]
    assert steps == ([0, 4], [0, 4, 8], [0, 4, 8, 12])


def test_clearml():
    Path("clearml.conf").write_text("sdk.development.report_use_subprocess: false")
    report, output = tracked("clearml")
    assert report["ids"][0] == report["ids"][1]
    assert report["steps_with_undefined"] == [0, 8, 16]
    assert report["handlers"] == ["trainlib"]
    assert "training goes on" not in output


@pytest.mark.parametrize("name", ["MLflow", "Wandb", "ClearML"])
def test_a_missing_library_is_named_before_any_training(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name.lower(), None)
    with pytest.raises(ImportError, match=f"pip install {name.lower()}"):
        getattr(trainlib, f"{name}Tracker")()
