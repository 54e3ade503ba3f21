import pandas as pd

import sl_tracker
from sl_tracker import Schedule


def test_the_ladders_cosine_runs_are_forecast_from_its_trunks_and_branches(ladder_csv):
    table = pd.read_csv(ladder_csv.with_name("ladder_curves.csv"))
    law = sl_tracker.fit_curves(table[table["phase"] != "cosine"])
    real = table[table["run"] == "cosine-d128x4-s0-6144"].iloc[2:]
    cosine = Schedule.standard(6144, peak=0.004, warmup=128, decay=1, shape="cosine")
    forecast = law.predict(params=851_968, schedule=cosine, steps=real["step"])
    assert abs(forecast["loss"] / real["loss"].to_numpy() - 1).max() < 0.02
    assert (forecast["low"] < real["loss"].to_numpy()).all()
    assert (forecast["high"] > real["loss"].to_numpy()).all()
