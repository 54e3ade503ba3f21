"""The logged model, away from the process that logged it."""

import json
import os
import signal
import site
import subprocess
import sys
import time
from pathlib import Path

import pytest
import requests

import sl_tracker
from sl_tracker.tracking.publishing.saved_model import save_model
from tests.stores import free_port


def test_it_holds_no_pickle_and_predicts_where_sl_tracker_is_not_installed(ladder_csv, tmp_path):
    fit = sl_tracker.fit(ladder_csv, draws=50)
    fit.save("fit.json")
    save_model(Path("fit.json"), tmp_path / "model")
    assert not [path for path in (tmp_path / "model").rglob("*") if path.suffix in (".pkl", ".pickle")]
    script = (
        "import sl_tracker_model as m, sys; law = m._load_pyfunc('model/data/law');"
        "print(law.predict([{'params': 10**8, 'tokens': '2B'}]).to_json(orient='records'));"
        "print(sys.modules['sl_tracker'].__file__, *sys.modules)"
    )
    # -S skips the files that make an editable install importable.
    path = os.pathsep.join([*site.getsitepackages(), "model/code"])
    output = subprocess.check_output(
        [sys.executable, "-S", "-c", script], env={"PYTHONPATH": path}, text=True
    )
    forecast, (origin, *modules) = json.loads(output.splitlines()[0]), output.splitlines()[1].split()
    assert "sl_tracker.zip" in origin
    assert forecast[0]["high"] == pytest.approx(fit.predict(1e8, 2e9)["high"][0])
    # The model's requirements name none of these.
    assert not {"clevercsv", "filelock", "jinja2", "matplotlib"} & set(modules)


def test_mlflow_serves_the_current_model(ladder, quick):
    fit = sl_tracker.analyze("ladder", tracking_uri=ladder.uri, draws=50).fit
    port, programs = free_port(), Path(sys.executable).parent
    command = ["mlflow", "models", "serve", "-m", "models:/ladder-law@current", "--env-manager", "local"]
    environment = {"MLFLOW_TRACKING_URI": ladder.uri, "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    server = subprocess.Popen(
        [*command, "-p", str(port)], env=os.environ | environment, start_new_session=True
    )

    def ask(body):
        deadline = time.monotonic() + 180
        while server.poll() is None and time.monotonic() < deadline:
            try:
                return requests.post(f"http://127.0.0.1:{port}/invocations", json=body, timeout=60)
            except requests.ConnectionError:
                time.sleep(0.2)
        pytest.fail("the model server did not start")

    try:
        for body in (
            {"dataframe_records": [{"params": 7_000_000_000, "tokens": 2e12}]},
            {"dataframe_split": {"columns": ["tokens", "params"], "data": [["2T", "7B"]]}},
            {"inputs": {"params": [7_000_000_000], "tokens": [2_000_000_000_000]}},
            {"inputs": {"params": ["7B"], "tokens": ["2T"]}},
        ):
            assert ask(body).json()["predictions"] == [
                pytest.approx(fit.predict(7e9, 2e12).to_dict("records")[0])
            ]
        narrow = ask({"inputs": {"params": ["7B"], "tokens": ["2T"]}, "params": {"level": 0.5}})
        expected = fit.predict(7e9, 2e12, level=0.5).to_dict("records")[0]
        assert narrow.json()["predictions"] == [pytest.approx(expected)]
        for record, message in (
            ({"params": -1, "tokens": 1}, "positive"),
            ({"n": 1}, "missing inputs ['params', 'tokens']"),
        ):
            refusal = ask({"dataframe_records": [record]})
            assert (refusal.status_code, message in refusal.text) == (400, True)
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()
