"""The peer, simple-scaling-laws, which needs Python 3.12 and so gets an environment of its own."""

import json
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

REQUIREMENT = "simple-scaling-laws==0.2.0"
ENVIRONMENT = Path(__file__).parents[1] / ".venv-peer"


def peer_forecasts(
    cases: Sequence[tuple[pd.DataFrame, pd.DataFrame]], draws: int | None = None
) -> list[pd.DataFrame]:
    """For each (known, targets): the columns loss, low, high and seconds. PEER_PYTHON names its Python."""
    python = ENVIRONMENT / "bin" / "python"
    if not (ENVIRONMENT / "bin" / "scaling-laws").exists():
        subprocess.run([os.environ.get("PEER_PYTHON", "python3.12"), "-m", "venv", ENVIRONMENT], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", REQUIREMENT], check=True)
    jobs = [
        {"known": known.to_dict("list"), "targets": targets.to_dict("list"), "draws": draws}
        for known, targets in cases
    ]
    script = Path(__file__).with_name("peer_side.py")
    done = subprocess.run(
        [python, "-P", script], input=json.dumps(jobs), stdout=subprocess.PIPE, text=True, check=True
    )
    return [pd.DataFrame(answer) for answer in json.loads(done.stdout)]
