from types import SimpleNamespace

import pytest


@pytest.fixture
def offline(monkeypatch):
    """Keeps what a run would send to MLflow in lists, for the many tests that are about training alone."""
    sent = SimpleNamespace(facts={}, logs=[], corners=[], points=[])

    class Recorder:
        def __init__(self, **_):
            self.describe, self.point = sent.facts.update, sent.points.append

        def log(self, step, metrics):
            is_of_schedule = metrics.keys() <= {"schedule", "fork"}
            (sent.corners if is_of_schedule else sent.logs).append({"step": step, **metrics})

        def state_dict(self):
            return {"trunk": "0" * 32}

        def close(self, failed):
            sent.failed = failed

    monkeypatch.setattr("sl_tracker.callbacks.trunk.run_log.Recorder", Recorder)
    return sent
