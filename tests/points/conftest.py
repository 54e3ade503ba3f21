from pathlib import Path

import pandas as pd
import pytest

from sl_tracker import read_points


@pytest.fixture
def ladder(ladder_csv):
    return pd.read_csv(ladder_csv)


@pytest.fixture
def read_text():
    def read(text, name="runs.csv", **options):
        Path(name).write_text(text, encoding="utf-8")
        return read_points(name, **options)

    return read
