"""Logs as the loggers of PyTorch, Lightning and Weights & Biases write them."""

import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import sl_tracker
from sl_tracker import InputError, load_curves, read_points
from tests.logs.written import (
    BATCH,
    LADDER,
    PEAK,
    Run,
    rates_of,
    tear,
    to_chart,
    to_lightning,
    to_run_table,
    to_tensorboard,
)

RUN = LADDER[0]
SIZES = {"params": str(RUN.params), "batch_tokens": str(BATCH)}


def write_ladder(folder, kind):
    folder.mkdir()
    if kind == "wandb":
        for number, key in enumerate(("val/loss", "lr")):
            to_chart(folder / f"wandb_export_{number}.csv", LADDER, key)
    for run in LADDER if kind != "wandb" else ():
        (to_tensorboard if kind == "tensorboard" else to_lightning)(folder / run.name, run.entries())
    to_run_table(folder / "runs.csv")
    return folder


@pytest.fixture(scope="module", params=["tensorboard", "lightning", "wandb"])
def ladder(request, tmp_path_factory):
    return write_ladder(tmp_path_factory.mktemp("logs") / "ladder", request.param)


@pytest.fixture(params=[to_tensorboard, to_lightning])
def write(request):
    return request.param


def assert_is(curves, run, name=None, steps=None):
    rows = curves[curves["run"] == (name or run.name)]
    steps = list(steps or range(50, run.steps + 1, 50))
    assert rows["step"].tolist() == steps
    assert rows["tokens"].tolist() == [BATCH * step for step in steps]
    assert rows["loss"].tolist() == pytest.approx([run.loss(step) for step in steps], rel=1e-6)
    assert set(rows["params"]) == {run.params}
    assert rates_of(curves, name or run.name)[: steps[-1]] == pytest.approx(
        run.rates[: steps[-1]], abs=0.011 * PEAK
    )


def test_a_ladder_gives_its_curves_and_its_final_losses(ladder):
    curves, points = load_curves(ladder), read_points(ladder).set_index("run")
    for run in LADDER:
        assert_is(curves, run)
        row = points.loc[run.name]
        assert (row["params"], row["tokens"], row["left_out"]) == (run.params, BATCH * run.steps, "")
        assert row["loss"] == pytest.approx(run.loss(run.steps))
    assert curves["annealed"].sum() == len(points) == len(LADDER)


def test_the_commands_fit_logs(ladder, cli):
    answer = cli("predict", "--logs", ladder, "--params", "1.6M", "--tokens", BATCH * 1500, "--json").json
    assert answer["loss"] == pytest.approx(Run(1_600_000, 1500).loss(1500), rel=0.005)
    is_chart = any(ladder.glob("wandb*"))
    assert answer["columns"]["tokens"] == ("wandb Step" if is_chart else "step") + "*batch_tokens"
    assert sl_tracker.fit_curves(ladder).sizes == [2e5, 8e5, 3.2e6]


def test_an_import_brings_the_curves_along_and_adds_nothing_twice(store, cli):
    folder = write_ladder(Path("logs"), "tensorboard")
    late = Run(6_400_000, 1000)
    to_tensorboard(folder / late.name, late.entries(last=300))
    to_run_table(Path("sizes.csv"), [*LADDER, late])
    command = (
        "import",
        folder,
        "--run-table",
        "sizes.csv",
        "--experiment",
        "ladder",
        "--tracking-uri",
        store.uri,
    )
    assert cli(*command, "--json").json["added"] == len(LADDER) + 1
    to_tensorboard(folder / late.name, late.entries(first=301))
    second = cli(*command, "--json").json
    assert (second["added"], second["unchanged"]) == (1, len(LADDER))

    curves = load_curves("ladder", tracking_uri=store.uri)
    for run in (*LADDER, late):
        assert_is(curves, run)
    assert curves["annealed"].sum() == (store.points()["left_out"] == "").sum() == len(LADDER) + 1


def test_missing_sizes_get_a_table_that_works_once_it_is_filled_in(ladder):
    shutil.copytree(ladder, "logs", ignore=shutil.ignore_patterns("runs.csv"))
    with pytest.raises(
        InputError, match="number of parameters and the tokens in a step for 9 of 9"
    ) as raised:
        load_curves("logs")
    table = pd.read_csv(io.StringIO(str(raised.value).split("\n\n")[1]))
    assert list(table) == ["run", "params", "batch_tokens"]
    table = table.assign(params=table["run"].str.extract(r"n(\d+k)")[0], batch_tokens=BATCH)
    with pytest.raises(InputError, match=r"(?s)the tokens in a step for 1 of 9 runs.*n200k-500,200000,4096"):
        load_curves(
            "logs", runs=table.assign(batch_tokens=table["batch_tokens"].where(table["run"] != "n800k-500"))
        )
    assert_is(load_curves("logs", runs=table), RUN)
    with pytest.raises(InputError, match="as runs= to load_curves or read_points"):
        sl_tracker.fit_curves("logs")
    assert len(sl_tracker.fit_curves(load_curves("logs", runs=table)).sizes) == 3


def test_a_restart_replaces_the_steps_that_it_repeats(write):
    lost = ((step, key, value + (step > 200)) for step, key, value in RUN.entries(last=330))
    write(Path(RUN.name), lost)
    write(Path(RUN.name), RUN.entries(first=201))
    assert_is(load_curves(RUN.name, columns=SIZES), RUN)
    assert read_points(RUN.name, columns=SIZES)["left_out"].tolist() == [""]


def test_a_gap_is_bridged(write):
    write(Path(RUN.name), (each for each in RUN.entries() if not 120 < each[0] < 290))
    assert_is(load_curves(RUN.name, columns=SIZES), RUN, steps=[50, 100, 300, 350, 400, 450, 500])


@pytest.mark.parametrize("lost", [1, 3, 15, 17, 20])
def test_a_torn_tail_never_gives_a_wrong_loss(write, lost):
    tear(write(Path(RUN.name), RUN.entries()), lost)
    curves, point = load_curves(RUN.name, columns=SIZES), read_points(RUN.name, columns=SIZES).iloc[0]
    assert_is(curves, RUN, steps=range(50, max(curves["step"].max(), 450) + 1, 50))
    assert (point["left_out"] == "") == (curves["step"].max() == 500) == curves["annealed"].any()


@pytest.mark.parametrize("lost", [1, 5, 30, 200])
def test_a_torn_export_is_read_up_to_its_last_whole_line(lost):
    tear(path := to_chart(Path("export.csv"), LADDER[:3], "val/loss"), lost)
    curves = load_curves(path, runs=to_run_table(Path("sizes.csv")))
    assert curves["loss"].tolist() == [
        next(x for x in LADDER if x.name == row.run).loss(row.step) for row in curves.itertuples()
    ]
    assert 1800 <= curves["step"].max() < 2000


@pytest.mark.parametrize(
    ("run", "last", "reason"),
    [
        (Run(200_000, 500, decay=0), 500, "ended at 100% of the peak"),
        (RUN, 470, "ended at 51% of the peak"),
        (Run(200_000, 500, 0.9), 400, "ended at 22%"),
    ],
)
def test_a_run_that_was_not_annealed_gives_a_curve_and_no_point(write, run, last, reason):
    write(Path(run.name), run.entries(last=last))
    assert reason in read_points(run.name, columns=SIZES)["left_out"].item()
    assert read_points(run.name, columns=SIZES | {"annealed": "1"})["left_out"].item() == ""
    assert not load_curves(run.name, columns=SIZES)["annealed"].any()


def test_versions_are_other_runs_unless_they_resume_and_a_shorter_one_is_a_branch():
    trunk, other = Run(200_000, 1000, decay=0), Run(800_000, 500)
    to_lightning(Path(), trunk.entries(), n_params=trunk.params, tokens_per_step=BATCH)
    to_lightning(Path(), other.entries(), n_params=other.params, tokens_per_step=BATCH)
    to_lightning(Path(), RUN.entries(first=401), n_params=RUN.params, tokens_per_step=BATCH)
    curves = load_curves("lightning_logs")
    assert_is(curves, trunk, "version_0")
    assert_is(curves, other, "version_1")
    assert_is(curves, RUN, "version_2", steps=[450, 500])
    assert curves.iloc[-1][["trunk", "fork_step", "annealed"]].tolist() == ["version_0", 400, True]


def test_the_table_of_runs_names_studies_trunks_and_runs_to_leave_out():
    trunk = Run(200_000, 1000, decay=0)
    for name, entries in {
        "long": trunk.entries(),
        "short": RUN.entries(first=401),
        "bad": RUN.entries(),
    }.items():
        to_tensorboard(Path("logs", name, "tb"), entries)
    Path("logs/runs.csv").write_text(
        "Name;Params (M);Tokens per step;trunk;study;left out\n"
        "long;0,2;4096;;web;\nshort;0,2;4096;long;web;\nbad;;;;web;wrong data\n"
    )
    curves, points = load_curves("logs"), read_points("logs").set_index("name")
    assert_is(curves, RUN, "short", steps=[450, 500])
    assert {*zip(curves["study"], curves["trunk"], strict=True)} == {("web", "long")}
    assert points.loc[["bad", "short"], ["run", "left_out"]].to_numpy().tolist() == [
        ["bad", "wrong data"],
        ["long", ""],
    ]


def test_sizes_come_from_hyperparameters_and_from_a_logged_count():
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(RUN.name) as writer:
        writer.add_hparams({"num_params": RUN.params}, {"final": 1.0})
        for step, key, value in RUN.entries():
            writer.add_scalar("tokens_seen", BATCH * step, step, new_style=True)
            if key == "lr":
                writer.add_scalar("optim/learning_rate", value, step)
            else:
                writer.add_scalars("loss", {key.partition("/")[0]: value}, step)
    assert_is(load_curves(RUN.name), RUN)


@pytest.mark.parametrize(
    ("settings", "is_enough"),
    [
        ({"batch_size": 8, "accumulate_grad_batches": 2, "seq_len": 256, "warmup_steps": 40}, True),
        ({"batch_size": 8, "gradient_accumulation_steps": 2, "seq_len": 256, "warmup_steps": 40}, True),
        ({"global_batch_size": 16, "micro_batch_size": 2, "block_size": 256, "max_steps": 500}, True),
        ({"micro_batch_size": 2, "world_size": 8, "block_size": 256}, True),
        ({"micro_batch_size": 2, "block_size": 256}, False),
        ({"batch_size": 2, "devices": 8, "block_size": 256}, False),
    ],
)
def test_tokens_come_from_settings_that_leave_no_doubt(settings, is_enough):
    to_lightning(Path(RUN.name), RUN.entries(), n_params=RUN.params, **settings)
    if is_enough:
        assert_is(load_curves(RUN.name), RUN)
    else:
        with pytest.raises(InputError, match="do not give the tokens in a step"):
            load_curves(RUN.name)


def test_a_stated_warm_up_fills_in_what_sparse_rates_miss():
    to_lightning(Path(RUN.name), (each for each in RUN.entries() if each[0] % 50 == 0), warmup_steps=40)
    assert_is(load_curves(RUN.name, columns=SIZES), RUN)


def test_formulas_apply_to_every_evaluation_and_doubt_about_the_loss_is_refused():
    entries = [
        (step, name, np.exp(x))
        for step, key, x in RUN.entries()
        if key == "val/loss"
        for name in ("web/ppl", "code/ppl")
    ]
    to_tensorboard(Path(RUN.name), [*entries, *(each for each in RUN.entries() if each[1] == "lr")])
    with pytest.raises(InputError, match=re.escape("--column 'loss=log(")):
        load_curves(RUN.name, columns=SIZES)
    with pytest.raises(InputError, match="no run has the key 'ppl'"):
        load_curves(RUN.name, columns=SIZES | {"loss": "ppl"})
    assert_is(
        load_curves(RUN.name, columns={"params": "200k", "tokens": "step*4096", "loss": "log(web/ppl)"}), RUN
    )


def test_a_diverged_run_keeps_its_nan(write):
    write(
        Path(RUN.name),
        ((step, key, np.nan if step > 300 and "loss" in key else x) for step, key, x in RUN.entries()),
    )
    assert load_curves(RUN.name, columns=SIZES)["loss"].isna().sum() == 4
    assert read_points(RUN.name, columns=SIZES)["left_out"].item().startswith("diverged")


def test_a_chart_against_anything_but_optimizer_steps_is_refused():
    with pytest.raises(InputError, match="against 'Relative Time \\(Process\\)'; set its X axis"):
        load_curves(
            to_chart(Path("time.csv"), [RUN], "val/loss", axis="Relative Time (Process)"), columns=SIZES
        )
    Path("calls").mkdir()
    for key in ("val/loss", "lr"):
        lines = [
            f'"{call}","{x}"'
            for call, (_, name, x) in enumerate(x for x in RUN.entries() if x[1] != "train/loss")
            if name == key
        ]
        Path("calls", f"{key[:2]}.csv").write_text("\n".join([f'"Step","a - {key}"', *lines]))
    with pytest.raises(InputError, match="counts calls of wandb"):
        load_curves("calls", columns=SIZES)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("keys", [["val/loss"], ["val/loss", "lr"]])
def test_a_chart_with_one_call_for_each_evaluation_is_refused(first, keys):
    rows = pd.DataFrame(RUN.entries()).pivot(index=0, columns=1, values=2).dropna()[keys].add_prefix("a - ")
    rows.set_axis(range(first, first + len(rows))).to_csv("calls.csv", index_label="Step")
    for sizes in (SIZES, {"params": "200k", "tokens": "step*4096"}):
        with pytest.raises(InputError, match="counts calls of wandb"):
            read_points("calls.csv", columns=sizes, runs=pd.DataFrame({"run": ["a"], "max_steps": [500]}))
    rows.to_csv("mended.csv", index_label="global_step")
    assert read_points("mended.csv", columns=SIZES)["tokens"].item() == BATCH * RUN.steps


@pytest.mark.parametrize("axis", ["Step", "train/global_step"])
@pytest.mark.parametrize("columns", [[], ["--column", f"tokens=step*{BATCH}"]])
def test_an_answer_says_when_it_rests_on_the_default_axis_of_a_chart(cli, axis, columns):
    Path("logs").mkdir()
    for key in ("val/loss", "lr"):
        to_chart(Path("logs", f"{key[:2]}.csv"), LADDER, key, axis)
    to_run_table(Path("logs/runs.csv"))
    answer = cli("predict", "--logs", "logs", *columns, "--params", "1M", "--tokens", "4M", "--draws", 50)
    assert "Read N from" in answer.out
    assert ("passes step= to wandb.log" in answer.out) == (axis == "Step")


def test_steps_that_count_evaluations_are_refused_until_their_tokens_are_given():
    to_tensorboard(Path("a"), [(step // 50, key, x) for step, key, x in RUN.entries() if step % 50 == 0])
    with pytest.raises(InputError, match="may count evaluations or epochs"):
        read_points("a", columns=SIZES)
    point = read_points("a", columns=SIZES | {"tokens": f"step*50*{BATCH}"})
    assert point["tokens"].item() == BATCH * RUN.steps


def test_a_long_run_may_log_its_loss_at_every_step():
    run = LADDER[-1]
    to_tensorboard(Path("a"), [(step, "val/loss", run.loss(step)) for step in range(1, run.steps + 1)])
    assert read_points("a", columns=SIZES)["tokens"].item() == BATCH * run.steps


@pytest.mark.parametrize("batch", [BATCH, 100_003])
@pytest.mark.parametrize("kind", ["tensorboard", "lightning", "wandb"])
def test_steps_that_count_tokens_are_refused_in_every_kind_of_log(kind, batch):
    Path("a").mkdir()
    if kind == "wandb":
        for key in ("val/loss", "lr"):
            to_chart(Path("a", f"{key[:2]}.csv"), [RUN], key, scale=batch)
    else:
        entries = [(step * batch, key, x) for step, key, x in RUN.entries()]
        (to_tensorboard if kind == "tensorboard" else to_lightning)(Path("a"), entries)
    with pytest.raises(InputError, match="seem to count tokens"):
        read_points("a", columns=SIZES)
    point = read_points("a", columns=SIZES | {"tokens": "step"}).iloc[0]
    assert (point["tokens"], point["left_out"]) == (batch * RUN.steps, "")


def test_a_run_with_no_rate_gives_a_point_only_if_something_shows_that_it_ended(write):
    write(Path("a"), (each for each in RUN.entries() if each[1] != "lr"))

    def reason(columns=SIZES, **row):
        runs = pd.DataFrame([{"run": "a", "study": "web"} | row])
        return read_points("a", columns=columns, runs=runs)["left_out"].item()

    assert re.search("no learning rate and no max_steps.*--column annealed=1", reason())
    assert not load_curves("a", columns=SIZES)["annealed"].any()
    assert "stopped at step 500 of 800" in reason(max_steps=800)
    assert reason(max_steps=500) == reason(annealed=1) == reason(SIZES | {"annealed": "1"}) == ""


def test_a_table_of_results_called_metrics_csv_is_still_a_table(ladder_csv):
    pd.read_csv(ladder_csv).assign(step=1).to_csv("metrics.csv", index=False)
    assert len(read_points("metrics.csv")) == 45


def test_a_table_of_curves_gives_its_branches_and_reads_back_as_it_was_saved(ladder_csv):
    curves = load_curves(ladder_csv.with_name("ladder_curves.csv"))
    assert (len(curves), curves["run"].nunique(), curves["trunk"].nunique()) == (313, 56, 11)
    curves.to_csv("saved.csv", index=False)
    columns = list(curves)[:12]
    pd.testing.assert_frame_equal(load_curves("saved.csv")[columns], curves[columns])


def test_a_folder_without_logs_and_a_table_without_steps_are_refused(ladder_csv):
    Path("empty").mkdir()
    with pytest.raises(InputError, match="empty holds no logs"):
        load_curves("empty")
    with pytest.raises(InputError, match="a table of runs describes logs"):
        read_points(ladder_csv, runs=ladder_csv)
    with pytest.raises(InputError, match="needs a column `step`"):
        load_curves(pd.read_csv(ladder_csv)[["params", "tokens", "loss"]])


def test_an_export_that_a_spreadsheet_has_saved_again_is_read_or_refused():
    chart = pd.read_csv(to_chart(Path("export.csv"), LADDER[:2], "val/loss"))
    chart.assign(notes="").iloc[:, ::-1].to_csv("moved.csv", sep=";", decimal=",", index=False)
    assert load_curves("moved.csv", columns=SIZES)["loss"].tolist() == pytest.approx(
        load_curves("export.csv", columns=SIZES)["loss"].tolist()
    )
    chart.assign(Step=chart["Step"].map("{:_}".format).str.replace("_", ".")).to_csv(
        "grouped.csv", index=False
    )
    with pytest.raises(InputError, match=r"'1\.000' is no whole step"):
        load_curves("grouped.csv", columns=SIZES)


def test_curves_without_the_names_of_their_runs_are_refused(ladder_csv):
    with pytest.raises(InputError, match="names them in a column `run`"):
        load_curves(pd.read_csv(ladder_csv.with_name("ladder_curves.csv")).drop(columns="run"))


def test_an_analysis_of_imported_logs_has_estimates_and_an_expected_curve(store, cli, monkeypatch):
    monkeypatch.setattr("sl_tracker.report.png.write_png", lambda *_: None)
    folder, constant = write_ladder(Path("logs"), "tensorboard"), Run(6_400_000, 2000, decay=0)
    to_tensorboard(folder / constant.name, constant.entries())
    to_run_table(folder / "runs.csv", [*LADDER, constant])
    assert cli("import", folder, "--experiment", "ladder", "--tracking-uri", store.uri).code == 0

    for _ in range(2):
        analysis = sl_tracker.analyze("ladder", tracking_uri=store.uri, draws=50).studies[""].analysis

    estimate = analysis.fit.points.query("estimated").iloc[0]
    assert estimate["loss"] == pytest.approx(Run(6_400_000, 2000).loss(2000), rel=0.01)
    assert analysis.ledger.empty and len(store.runs("point")) == len(LADDER) + 1
    assert analysis.plan.curve["loss"].iloc[-1] == pytest.approx(analysis.plan.loss)
    assert (
        "on the way"
        in cli(
            "plan", "--experiment", "ladder", "--tracking-uri", store.uri, "--flops", 1e15, "--draws", 50
        ).out
    )


def test_the_log_of_one_run_is_said_to_be_too_little_for_a_law(tmp_path):
    history = [{"step": 100 * at, "eval_loss": 6 - at / 2} for at in (1, 2, 3)]
    file = tmp_path / "trainer_state.json"
    file.write_text(json.dumps({"global_step": 300, "log_history": history}))
    with pytest.raises(InputError, match="the log of one run"):
        sl_tracker.fit(file)
