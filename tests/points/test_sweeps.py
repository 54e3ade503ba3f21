"""The learning rate of each parameter group is a setting of a sweep."""

import numpy as np
import pandas as pd
import pytest

from sl_tracker import read_points
from sl_tracker.points.exclusions import NOT_BEST_SETTING


def kept(rates, losses):
    """The rows that feed the law, of runs with one N, D and `lr` and these rates for their two groups."""
    table = pd.DataFrame(rates, columns=["lr_group_0", "lr_group_1"]).assign(loss=losses)
    points = read_points(table.assign(params=1e8, tokens=2e9, lr=0.001))
    assert set(points["left_out"]) <= {"", NOT_BEST_SETTING}
    return np.flatnonzero(points["left_out"] == "").tolist()


@pytest.mark.parametrize(
    ("rates", "losses", "expected"),
    [
        ([(0.001, 0.01), (0.001, 0.02), (0.001, 0.04)], [3.1, 3.0, 3.2], [1]),
        ([(0.001, 0.02), (0.001, 0.02), (0.001, 0.04)], [2.9, 3.3, 3.0], [2]),
        ([(0.001, 0.02), (0.001, 0.02)], [3.0, 3.1], [0, 1]),
        ([(0.001, 0.02), (0.001, 0.0)], [3.0, 3.1], [0]),
        ([(0.001, 0.02), (0.001, None)], [3.0, 3.1], [0]),
        ([(0.001, 0.02), (None, None)], [3.0, 3.1], [0, 1]),
    ],
    ids=["sweep", "seeds are averaged", "seeds", "frozen group", "one group fewer", "not recorded"],
)
def test_runs_that_differ_in_any_groups_rate_are_settings(rates, losses, expected):
    assert kept(rates, losses) == expected


def test_the_rates_are_numbers_in_an_export_too(read_text):
    points = read_text("N;D;loss;params.sl.lr_group_10\n1M;1B;3,1;0,02\n1M;1B;3,0;0,04")
    assert points["lr_group_10"].tolist() == [0.02, 0.04]
    assert points["left_out"].tolist() == [NOT_BEST_SETTING, ""]
