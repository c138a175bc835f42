"""Run examples/forecasting.py, and check its backtest and its forecast against the raw data."""

import runpy
import sys
from pathlib import Path

import pandas as pd
import pytest
from checked_first import checked_first
from statsmodels.datasets import co2

SCRIPT = Path(__file__).parents[1] / "examples" / "forecasting.py"


def test_the_forecast_beats_last_season_and_goes_past_the_last_row(monkeypatch):
    monkeypatch.setattr(sys, "argv", [SCRIPT.name, "--quick"])
    with checked_first():
        done = runpy.run_path(str(SCRIPT), run_name="__main__")
    values = done["observed"].set_index(["series", "month"])["value"]
    backtest, errors = done["backtest"], done["errors"]
    assert set(backtest["month"].dt.year) == {1998, 1999, 2000, 2001}
    for column, years in (("target", 0), ("last_season", 1)):
        rows = zip(backtest["series"], backtest["month"] - pd.DateOffset(years=years), strict=True)
        assert backtest[column].tolist() == pytest.approx(values[list(rows)].tolist())
    assert (errors["prediction"] < errors["last_season"]).all()
    written = pd.read_csv("forecast.csv").query("series == 'co2'")
    assert written["month"].tolist() == [f"2002-{month:02}-01" for month in range(1, 13)]
    assert 0.5 < written["prediction"].mean() - co2.load_pandas().data["co2"]["2001":].mean() < 3
