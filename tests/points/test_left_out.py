import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sl_tracker import InputError, read_points
from sl_tracker.points.exclusions import DIVERGED, NOT_ANNEALED, NOT_BEST_SETTING, REPEATED_DATA
from sl_tracker.points.table import by_study, one_study, usable

SWEEP = pd.DataFrame(
    [
        # One lucky seed does not make the first rate the best.
        (1e6, 1.000e9, 0.001, 64, 3.00),
        (1e6, 1.000e9, 0.001, 64, 3.30),
        (1e6, 1.000e9, 0.00195, 64, 3.10),
        (1e6, 1.000e9, 0.001953, 64, 3.12),
        (1e6, 1.002e9, 0.00195, 512, 3.20),
        (1e6, 2.000e9, 0.001, 64, 3.05),
        (2e6, 2.000e9, 0.1, 64, 7.00),
    ],
    columns=["params", "tokens", "learning_rate", "batch_size", "loss"],
)
SWEEP_REASONS = [NOT_BEST_SETTING, NOT_BEST_SETTING, "", "", NOT_BEST_SETTING, "", DIVERGED]


@given(st.permutations(range(len(SWEEP))))
def test_a_sweep_keeps_its_best_setting_with_all_seeds_in_any_order(order):
    points = read_points(SWEEP.iloc[order])
    assert points["left_out"].tolist() == [SWEEP_REASONS[row] for row in order]
    assert points["run"].tolist() == read_points(SWEEP)["run"][order].tolist()
    pd.testing.assert_frame_equal(read_points(points), points)


def test_a_sweep_of_scores_keeps_the_highest():
    scores = SWEEP.assign(loss=[0.0, 0.2, 0.3, 0.32, 0.25, 0.4, 0.9])
    assert usable(read_points(scores, higher_is_better=True)).index.tolist() == [2, 3, 5, 6]
    misjudged = read_points(scores[1:])
    assert usable(read_points(misjudged, higher_is_better=True)).index.tolist() == [1, 2, 4, 5]


def test_studies_are_judged_apart():
    both = pd.concat([SWEEP.assign(study="a"), SWEEP.assign(study="b", loss=SWEEP["loss"] * 3)])
    assert read_points(both)["left_out"].tolist() == SWEEP_REASONS * 2


def test_each_reason(ladder):
    table = ladder.assign(annealed=True, unique_tokens=1e12, left_out="")
    table.loc[0, "annealed"] = False
    table.loc[1:3, "loss"] = [np.nan, np.inf, 1.797e308]
    table.loc[4, "unique_tokens"] = 1e6
    table.loc[5, "params"] = np.nan
    table.loc[6, ["left_out", "loss"]] = ["bad node", 0]
    table.loc[40, "loss"] = 5.5
    assert read_points(table).query("left_out != ''")["left_out"].to_dict() == {
        0: NOT_ANNEALED,
        1: "the loss is missing or NaN",
        2: "diverged: the loss is infinite",
        3: "diverged: the loss is infinite",
        4: REPEATED_DATA,
        5: "no value for params",
        6: "bad node",
        40: DIVERGED,
    }


@pytest.mark.parametrize(
    ("column", "marks", "kept"),
    [("annealed", "x,", 0), ("annealed", "no,", 1), ("Left out", "yes,no", 1), ("Left out", ",too noisy", 0)],
)
def test_marks_typed_in_a_sheet(read_text, column, marks, kept):
    first, second = marks.split(",")
    assert usable(read_text(f"N,D,loss,{column}\n1M,1B,3,{first}\n2M,1B,3,{second}")).index.tolist() == [kept]


def test_curves_keep_only_their_annealed_ends(ladder_csv):
    points = read_points(ladder_csv.with_name("ladder_curves.csv"))
    assert points["left_out"].value_counts().to_dict() == {NOT_ANNEALED: 266, "": 47}


def test_other_data_is_another_study(read_text):
    points = read_text("N,D,loss,Dataset,tokenizer\n1M,1B,3,web,bpe\n1M,1B,1,code,bpe")
    assert list(by_study(points)) == ["code", "web"]
    assert one_study(points, "web")["loss"].tolist() == [3]
    for study in (None, "books"):
        with pytest.raises(InputError, match="'code', 'web'"):
            one_study(points, study)


@pytest.mark.parametrize(
    "name",
    [
        "chinchilla",
        "gadre",
        "gemstones",
        "loss_to_loss",
        "misfitting",
        "olmo_ladder",
        "porian",
        "porian_curves",
    ],
)
def test_published_studies_read_whole(published_data, name):
    file, columns = published_data / f"{name}.csv", ["study", "run", "params", "tokens", "flops", "loss"]
    expected = pd.read_csv(file, dtype=dict.fromkeys(columns[2:], float))[columns]
    pd.testing.assert_frame_equal(usable(read_points(file))[columns], expected, rtol=1e-14)


def test_published_sweeps_and_repeats(published_data):
    sweep = read_points(published_data / "steplaw_sweep.csv")
    assert set(usable(sweep)["run"]) == set(pd.read_csv(published_data / "steplaw.csv")["run"])
    assert (sweep["left_out"] == DIVERGED).equals(sweep["loss"] > 4)
    repeats = read_points(published_data / "datablations.csv")
    assert (repeats["left_out"] == REPEATED_DATA).equals(repeats["epochs"] > 1)
    experts = usable(read_points(published_data / "moe_sweep.csv"))
    assert len(experts) == 16
    assert experts["params"].equals(experts["active_params"])
