"""Tables as people save them. Each gives the right points, or advice that leads to them when followed."""

import json
import re
import shlex

import numpy as np
import pandas as pd
import pytest

import sl_tracker
from sl_tracker import InputError, read_points
from sl_tracker.fitting.fit_settings import FitSettings
from sl_tracker.fitting.jumps import find_jump
from sl_tracker.fitting.regression import plain_fit
from sl_tracker.fitting.sample import Sample
from sl_tracker.points.exclusions import DIVERGED, TOO_GOOD
from sl_tracker.points.origins import describe_origins, origins_of
from sl_tracker.points.table import usable
from sl_tracker.sources.formulas import evaluate, missing_key
from sl_tracker.tracking.client import find_experiment
from sl_tracker.tracking.importer import import_points

CORE = ["params", "tokens", "loss"]
N = np.repeat(2e7 * 2.0 ** np.arange(5), 4)
D = N * np.tile([5, 10, 20, 40], 5)


def law(params, tokens):
    return 1.69 + 406.4 / params**0.34 + 410.7 / tokens**0.28


L = law(N, D)
GRID = pd.DataFrame({"params": N, "tokens": D, "loss": L})


def noisy(table, seed=0, noise=0.003):
    return table.assign(loss=table["loss"] * np.exp(np.random.default_rng(seed).normal(0, noise, len(table))))


def two(column, first, second, ratio=1.04):
    return pd.concat([GRID.assign(**{column: first}), GRID.assign(**{column: second}, loss=L * ratio)])


def assert_is_grid(points):
    np.testing.assert_allclose(usable(points).sort_values(["params", "tokens"])[CORE], GRID, rtol=1e-6)


def advice_in(error):
    words = re.findall(r"--(column|ignore) ('[^']+'|[^\s,]*[^\s,.])", str(error))
    return dict(shlex.split(word)[0].partition("=")[::2] for _, word in words)


@pytest.mark.parametrize(
    "columns",
    [
        {"N": N, "D": D, "train_loss": L - 0.1, "eval/c4/CrossEntropyLoss": L, "val_loss_std": 0.01},
        {"N": N, "D": D, "latest_train_loss": L - 0.1, "val_bpb": L},
        {"N": N, "D": D, "test_loss": L + 0.1, "valloss": L, "best_val_loss": L - 0.01},
        {"N": N, "token_num": D, "flops": 9 * N * D, "loss": L},
        {"model_size": N * 1.1, "n_params": N, "token_budget": D * 1.01, "tokens_seen": D, "loss": L},
        {"Params (M)": N / 1.01e6, "params": N, "D": D, "loss": L},
        {"N": 1e9, "N_active": N, "D": D, "loss": L},
        {"tokens": D, "flops": 6 * N * D, "loss": L},
    ],
)
def test_the_surest_columns_are_taken(columns):
    assert_is_grid(read_points(pd.DataFrame(columns)))


@pytest.mark.parametrize(
    "columns",
    [
        {"N": N, "D": D, "loss": L - 0.1, "Web Eval Loss": L},
        {"N": N, "D": D, "train_loss": L - 0.1, "val_ppl": np.exp(L)},
        {"N": N, "D": D, "perplexity": np.exp(L)},
        {"N": N, "D": D, "train_loss": L - 0.1, "books": L, "hellaswag": 1 / L},
        {"N": N, "D": D, "final_loss": L - 0.1, "best_val": L},
        {"N": N, "D": D, "train_loss": L - 0.1, "val_loss": [[9.0, loss] for loss in L.tolist()]},
        {"N": N, "steps": D / 2**19, "batch_size": 2**19, "seq_len": 1000, "loss": L},
        {"N": N, "steps": D / 1e5, "global_batch_size": 100, "n_gpus": 4, "seq_len": 1000, "loss": L},
        {"N": N, "steps": D / 1e5, "micro_batch_size": 25, "n_gpus": 4, "seq_len": 1000, "loss": L},
        {"N": N, "length": D, "loss": L},
        {"N": N, "tpp": D / N, "loss": L},
        {"N": N, "amount": D, "flops": 9 * N * D, "loss": L},
        {"params": N / 1e6, "tokens": D / 1e6, "loss": L},
        {"params": N / 1e6, "tokens": D / 1e9, "loss": L},
        {"params": N / 1e9, "flops": 6 * N * D / 1e18, "loss": L},
        {"params": N, "tokens": D, "flops": 6 * N * 256, "loss": L},
        {"params": N, "tokens": D, "flops": 6 * N * 1e7, "loss": L},
        {"params": N, "max_steps": D / 1e5, "batch_size": 100, "seq_len": 1000, "loss": L},
        {"params": N, "tokens_in_run": D, "flops": 9 * N * D, "loss": L},
        {"name": [f"{size / 1e6:g}M" for size in N], "tokens": D, "loss": L},
        {"model": [f"{size / 1e6:g}M" for size in N], "tokens": D, "loss": L},
    ],
)
def test_following_the_advice_gives_the_right_points(columns):
    pd.DataFrame(columns).to_csv("runs.csv", index=False)
    with pytest.raises(InputError) as refusal:
        read_points("runs.csv")
    points = read_points("runs.csv", columns=advice_in(refusal.value))
    assert_is_grid(points)
    np.testing.assert_allclose(points["flops"] / (6 * N * D), 1.25, atol=0.251)


def test_runs_obey_the_rules_of_tables(store):
    experiment = find_experiment(store.client, store.experiment, create=True).experiment_id
    for row in two("weight_decay", 0.1, 0.0).query("params == 2e7").itertuples():
        run = store.client.create_run(experiment).info.run_id
        logged = {"n_params": row.params, "max_steps": row.tokens / 1e5, "tokens_per_step": 1e5}
        for key, value in (logged | {"weight_decay": row.weight_decay, "api_key": run}).items():
            store.client.log_param(run, key, value)
        store.client.log_metric(run, "val_ppl", np.exp(row.loss))
        store.client.set_terminated(run)
    with pytest.raises(InputError) as refusal:
        store.points()
    mapping = advice_in(refusal.value)
    points = store.points(columns=mapping)
    np.testing.assert_allclose(usable(points)[CORE], GRID[:4])
    assert "weight_decay" in points["left_out"].iloc[-1]
    assert "api_key" not in points
    assert origins_of(points)["loss"] == "log(val_ppl)"
    assert len(usable(store.points(columns=mapping | {"weight_decay": None}))) == 8


def test_an_imported_table_has_the_files_studies_and_takes_formulas(store):
    table = two("tokenizer", "a", "b").assign(study="s")[::10]
    import_points(table, store.experiment, tracking_uri=store.uri)
    assert (
        set(store.points()["study"]) == set(read_points(table)["study"]) == {"s tokenizer=a", "s tokenizer=b"}
    )
    assert set(store.points(columns={"tokenizer": None})["study"]) == {"s"}
    assert store.points(columns={"tokens": "2*tokens"})["tokens"].tolist() == (2 * table["tokens"]).tolist()


def test_the_columns_are_named_however_often_the_points_are_read():
    points = read_points(
        pd.DataFrame({"n_params": N, "steps": D / 64, "val": L}),
        columns={"tokens": "steps*64", "loss": "val"},
    )
    said = "Read N from 'n_params', D from 'steps*64', FLOPs as 6ND and loss from 'val'."
    assert describe_origins(origins_of(sl_tracker.fit(points, draws=20).points)) == said


@pytest.mark.parametrize(
    ("formula", "value"),
    [
        ("a/b*2", 14),
        ("a / b", 3),
        ("12*a^2 - b", 430),
        ("(a + b)/4/2", 1),
        ("val-loss*1e+1", 50),
        ("log(1)+2k", 2000),
    ],
)
def test_formulas(formula, value):
    keys = {"a": 6.0, "b": 2.0, "a/b": 7.0, "val-loss": 5.0}
    assert evaluate(formula, keys.get) == value
    assert missing_key(f"{formula}*train/c", keys.get) == "train/c"


@pytest.mark.parametrize(
    ("column", "first", "second"), [("data", "a", "b"), ("seq_len", 512, 2048), ("arch", "a", "b")]
)
def test_conditions_and_recipes_split_a_study(column, first, second):
    table = noisy(two(column, first, second))
    assert set(read_points(table)["study"]) == {f"{column}={first}", f"{column}={second}"}
    assert set(read_points(table, columns={column: None})["study"]) == {""}
    assert set(read_points(table, columns={"study": "'all'"})["study"]) == {"all"}


def test_recipes_of_slightly_different_sizes_are_told_apart():
    other = GRID.assign(params=N * 1.1, loss=law(N * 1.1, D) * 1.04, arch="b")
    assert read_points(noisy(pd.concat([GRID.assign(arch="a"), other])))["study"].nunique() == 2


@pytest.mark.parametrize(
    ("column", "best", "worse"), [("weight_decay", 0.1, 0.0), ("rope", 1, 2), ("mup", True, False)]
)
def test_a_setting_is_swept_and_named(column, best, worse):
    points = read_points(two(column, best, worse))
    assert_is_grid(points)
    assert set(points["left_out"][20:]) == {f"not the best {column} for its params and tokens"}


@pytest.mark.parametrize("seed", range(5))
def test_results_and_what_goes_with_size_leave_seeds_alone(seed):
    table = noisy(two("shard", "a", "b", ratio=1), seed)
    size = table["params"]
    table = table.assign(
        width=size**0.5, label=size.map("m{:g}".format), wd=1 / size, accuracy=(1 / table["loss"]).round(2)
    )
    points = read_points(table.assign(length=(table["tokens"] / size).map("ratio {:g}".format)))
    assert set(points["study"]) == set(points["left_out"]) == {""}


@pytest.mark.parametrize(
    "signs",
    [
        lambda step: {"iter": step, "max_iters": 8},
        lambda step: {"lr": 1e-3 * (1 - step / 8.1)},
        lambda step: {"global_step": step},
        lambda step: {"checkpoint": [f"step{2**each}" for each in step]},
    ],
)
def test_only_the_last_checkpoint_is_a_final_loss(signs):
    size, step = np.repeat([1e7, 2e7], 8), np.tile(np.arange(1, 9), 2)
    table = pd.DataFrame(
        {"model": size.astype(str), "N": size, "D": 1e8 * step, "loss": law(size, 1e8 * step)} | signs(step)
    )
    assert usable(read_points(table)).index.tolist() == [7, 15]
    assert len(usable(read_points(table, columns={"annealed": "1"}))) == 16


@pytest.mark.parametrize(("tokens", "loss"), [(2e5, 1.0), (2e5, 3.2), (5e8, 1.0)])
def test_toy_runs_are_set_aside(tokens, loss):
    toys = pd.DataFrame({"params": 5e4 * np.arange(1, 7), "tokens": tokens, "loss": loss})
    assert read_points(pd.concat([GRID, toys]))["left_out"].tolist() == [""] * 20 + [TOO_GOOD] * 6


def test_diverged_sizes_do_not_evict_the_small_ones():
    table = GRID.assign(loss=np.where(N > 1e8, 9.0, L))
    assert read_points(table)["left_out"].tolist() == [""] * 12 + [DIVERGED] * 8


RUNS = GRID.to_dict("records")
KEYED = {f"r{number}": run for number, run in enumerate(RUNS)}


@pytest.mark.parametrize(
    "document",
    [
        KEYED,
        {"config": {"seed": 1}, "results": KEYED},
        {"a": dict(list(KEYED.items())[:19]), "b": {"r19": RUNS[19]}},
        {"note": "x", "runs": RUNS},
        GRID.to_dict("list"),
        json.loads(GRID.to_json(double_precision=15)),
        GRID.to_dict("split"),
        [
            {"params": size, "runs": rows[["tokens", "loss"]].to_dict("records")}
            for size, rows in GRID.groupby("params")
        ],
    ],
)
def test_json_in_any_nesting(read_text, document):
    assert_is_grid(read_text(json.dumps(document, indent=1), "runs.json"))


def test_markdown_among_prose(read_text):
    rows = "".join(
        f"| [m](x) | ~{n / 1e6:g}M | `{d:g}` | **{loss}** ± 0.01 |\n" for n, d, loss in GRID.to_numpy()
    )
    text = "# Set-up\n\na | b\n--|--\n1 | 2\n\n"
    text += f"| Model | n_params | Tokens | *Val loss* ↓ |\n|---|--:|:-:|---|\n{rows}\nDone."
    assert_is_grid(read_text(text, "README.md"))


def test_size_and_loss_alone_give_a_law_in_n(cli):
    sizes = 2e7 * 2.0 ** np.arange(6)
    pd.DataFrame({"params": sizes, "val_loss": law(sizes, 1e9)}).to_csv("runs.csv", index=False)
    answer = cli("predict", "--csv", "runs.csv", "--params", "1B", "--tokens", "1B", "--draws", 20, "--json")
    assert answer.json["loss"] == pytest.approx(law(1e9, 1e9), rel=1e-3)
    assert cli("fit", "--csv", "runs.csv", "--draws", 20, "--out", "out").code == 0
    with pytest.raises(InputError, match="no column for tokens"):
        sl_tracker.fit("runs.csv", law="chinchilla")


def test_the_command_line_ignores_a_column_and_names_the_others(cli):
    GRID.assign(flops=6 * N).to_csv("runs.csv", index=False)
    ask = ("predict", "--csv", "runs.csv", "--params", "1B", "--tokens", "10B", "--draws", 20)
    assert "--ignore flops" in cli(*ask).err
    assert "D from 'tokens', FLOPs as 6ND" in cli(*ask, "--ignore", "flops").out


def test_secrets_in_addresses_are_removed():
    table = two("dataset", "s3://me:a-long-secret@bucket/a", "https://host/b?token=a-long-secret")
    assert "a-long-secret" not in read_points(table.assign(source=table["dataset"])).to_csv()


@pytest.mark.parametrize("seed", range(3))
def test_a_jump_is_reported_and_noise_is_not(seed):
    def jumps(table):
        return [each.finding for each in sl_tracker.fit(table, draws=20).diagnostics if each.name == "jump"]

    table, days = noisy(GRID, seed), np.random.default_rng(seed).permutation(20)
    dated = table.assign(date=[f"2025-03-{day + 1:02}" for day in days])
    assert not jumps(dated)
    assert (
        "160M parameters and more" in jumps(table.assign(loss=table["loss"] * np.where(N > 1e8, 0.95, 1)))[0]
    )
    assert "'date'" in jumps(dated.assign(loss=table["loss"] * np.where(days > 11, 0.95, 1)))[0]


def test_a_batch_that_may_be_per_device_gets_both_formulas():
    table = pd.DataFrame({"N": N, "steps": D / 1e5, "batch_size": 100, "gpus": 4, "seq_len": 1000, "loss": L})
    both = r"steps.batch_size.seq_len' if .* whole batch.*steps.batch_size.gpus.seq_len' if it is per device"
    with pytest.raises(InputError, match=both):
        sl_tracker.fit(table)


def test_hand_logged_runs_are_asked_about_an_oddly_named_loss(store):
    experiment = find_experiment(store.client, store.experiment, create=True).experiment_id
    for row in GRID[:4].itertuples():
        run = store.client.create_run(experiment).info.run_id
        logged = {"params": row.params, "tokens": row.tokens, "loss": row.loss - 0.1, "best_val": row.loss}
        for key, value in logged.items():
            store.client.log_metric(run, key, value)
        store.client.set_terminated(run)
    with pytest.raises(InputError) as refusal:
        store.points()
    np.testing.assert_allclose(store.points(columns=advice_in(refusal.value))[CORE], GRID[:4])


@pytest.mark.parametrize(
    "sizes", [{"N": N, "D": D}, {"N": N, "C": 6 * N * D}, {"N": N, "D": D, "C": 7 * N * D}]
)
def test_an_import_remembers_what_was_logged_and_what_was_derived(store, sizes):
    table = pd.DataFrame(sizes | {"val_loss": L})[:3]
    import_points(table, store.experiment, tracking_uri=store.uri)
    assert origins_of(store.points()) == origins_of(read_points(table))
    changed, expected = (
        store.points(columns={"params": "params*2"}),
        read_points(table, columns={"params": "N*2"}),
    )
    np.testing.assert_allclose(changed[[*CORE, "flops"]], expected[[*CORE, "flops"]])


def test_an_import_with_no_record_of_its_columns_derives_its_flops_again(store):
    import_points(GRID[:3], store.experiment, tracking_uri=store.uri)
    for run in store.runs():
        store.client.delete_tag(run.info.run_id, "sl.columns")
    np.testing.assert_allclose(store.points(columns={"tokens": "tokens*8"})["flops"], (48 * N * D)[:3])


def curves(shares):
    """Each run of the grid at these shares of its schedule, with a higher loss before its end."""
    rows = GRID.assign(run=[f"r{n}" for n in range(20)]).merge(pd.Series(shares, name="share"), how="cross")
    tokens = rows["tokens"] * rows["share"]
    return rows.assign(tokens=tokens, loss=law(rows["params"], tokens) * (1.1 - 0.1 * rows["share"]))


@pytest.mark.parametrize(
    "signs",
    [
        lambda rows: {"is_final": rows["share"] == 1},
        lambda rows: {"progress": 100 * rows["share"]},
        lambda rows: {"model": rows["run"] + rows["tokens"].map("/checkpoint-{:.0f}".format)},
        lambda rows: {"step": rows["tokens"] / 1e5},
        lambda rows: {},
    ],
)
def test_checkpoints_that_share_a_run_are_left_out(signs):
    rows = curves([0.25, 0.5, 0.75, 1])
    assert_is_grid(read_points(rows.assign(**signs(rows)).drop(columns="share")))


def test_rows_that_may_be_branches_or_checkpoints_are_asked_about():
    def asked(table, **options):
        found = sl_tracker.fit(read_points(table, **options), draws=20).diagnostics
        return [str(each) for each in found if each.name == "checkpoints"]

    size, step = np.repeat(N[::4], 6), np.tile(np.arange(1, 7), 5)
    table = pd.DataFrame({"run": size.astype(str), "N": size, "D": 1e9 * step, "step": step})
    table = table.assign(loss=law(size, 1e9 * step))
    assert "--column name=run" in asked(table)[0]
    assert len(usable(read_points(table, columns={"name": "run"}))) == 5
    assert not asked(table, columns={"annealed": "1"})


@pytest.mark.parametrize(
    ("column", "values"), [("git_sha", ["abc12", "ffe12"]), ("weight_decay", [0.1, 0.2])]
)
def test_a_column_that_explains_the_losses_splits_runs_that_never_meet(column, values):
    group = (np.arange(20) + np.arange(20) // 4) % 2
    table = noisy(GRID.assign(**{column: np.array(values)[group]}))
    assert read_points(table)["study"].nunique() == 1
    with pytest.raises(InputError, match=f"--ignore {column}"):
        sl_tracker.fit(table.assign(loss=table["loss"] * (1 + 0.04 * group)))


def test_a_corpus_is_one_however_it_is_capitalised_and_a_split_says_how_to_undo_it():
    assert set(read_points(two("corpus", "FineWeb", "fineweb", 1))["study"]) == {""}
    table = two("corpus", "web-10BT", "web-100BT", 1)
    with pytest.raises(InputError, match="told apart by 'corpus'") as refusal:
        sl_tracker.fit(table)
    assert set(read_points(table, columns=advice_in(refusal.value))["study"]) == {""}


def test_the_advice_on_a_jump_leads_to_the_later_runs_and_an_imports_order_is_no_time(store):
    def jumps(points):
        return [str(each) for each in sl_tracker.fit(points, draws=20).diagnostics if each.name == "jump"]

    table = two("date", "2025-01-10", "2025-02-10", 0.96)
    advice = jumps(table)[0]
    assert "from 2025-02-10 on" in advice
    import_points(table, store.experiment, tracking_uri=store.uri)
    for points in (read_points(table, columns=advice_in(advice)), store.points(columns=advice_in(advice))):
        np.testing.assert_allclose(points.query("study == '1'")["loss"], 0.96 * L)
    assert not jumps(store.points(columns={"date": None}))


def test_a_jump_is_dated_rightly_where_the_day_comes_first():
    table = two("date", "28/03/2025", "02/04/2025", 0.96)
    advice = next(str(each) for each in sl_tracker.fit(table, draws=20).diagnostics if each.name == "jump")
    assert "from 2025-04-02 on" in advice
    later = read_points(table, columns=advice_in(advice)).query("study == '1'")
    np.testing.assert_allclose(later["loss"], 0.96 * L)


def test_checkpoints_with_no_mark_are_known_by_their_losses_or_asked_about():
    size, share = np.repeat(N[::4], 10), np.tile(np.arange(1, 11) / 10, 5)
    finals = noisy(pd.DataFrame({"N": size, "D": 40 * size * share, "loss": law(size, 40 * size * share)}))
    # The rate is constant, and then falls to zero over the last fifth of each run.
    decayed = finals.assign(loss=finals["loss"] * (1 + 0.05 * np.minimum(1, 5 * (1 - share))))

    assert usable(read_points(decayed))["tokens"].tolist() == (40 * N[::4]).tolist()
    assert len(usable(read_points(decayed, columns={"annealed": "1"}))) == 50
    assert len(usable(read_points(finals))) == 50
    assert "checkpoints" in [each.name for each in sl_tracker.fit(finals, draws=20).diagnostics]


def test_branches_are_not_taken_for_checkpoints_because_another_study_has_lower_losses():
    branches = GRID.assign(run=N.astype(str), step=D / 1e5)
    short = branches[D < 40 * N].assign(study="code", loss=0.5 * GRID["loss"])
    assert len(usable(read_points(pd.concat([branches.assign(study="web"), short])))) == 35


@pytest.mark.parametrize(
    ("header", "values", "advice"),
    [
        ("wikitext", 1.1 * L, "wikitext"),
        ("our_news", 0.9 * L, "our_news"),
        ("WikiText-103", np.exp(1.1 * L), "log(WikiText-103)"),
    ],
)
def test_a_plain_loss_beside_a_column_named_for_a_corpus_is_asked_about(header, values, advice):
    table = GRID.assign(**{header: values})
    with pytest.raises(InputError, match="may be a training loss") as error:
        read_points(table)

    assert advice_in(error.value) == {"loss": advice}
    chosen = read_points(table, columns=advice_in(error.value))["loss"]
    np.testing.assert_allclose(chosen, np.log(values) if "log" in advice else values)


@pytest.mark.parametrize(
    "others",
    [
        {"lambada": 1 - L / 5},
        {"smoothed": 1.001 * L},
        {"c4": L, "pile": 0.9 * L},
        {"c4": 1.1 * L, "pile": 0.9 * L},
    ],
)
def test_a_plain_loss_is_read_beside_scores_and_beside_its_own_parts(others):
    assert_is_grid(read_points(GRID.assign(**others)))


def test_jumps_are_told_from_noise_and_from_lucky_trunks():
    size = np.repeat(2e7 * 2.0 ** np.arange(7), 5)
    tokens = size * np.tile([5, 10, 20, 40, 80], 7)
    table = pd.DataFrame(
        {"run": size.astype(str), "params": size, "tokens": tokens, "flops": 6 * size * tokens}
    )

    def found(noise, offsets, change):
        count = 0
        for seed in range(100, 120):
            random = np.random.default_rng(seed)
            scatter = random.normal(0, noise, 35) + np.repeat(random.normal(0, offsets, 7), 5)
            rows = table.assign(
                loss=law(size, tokens) * np.exp(scatter) * np.where(size > 5e8, 1 + change, 1)
            )
            sample = Sample.of(rows)
            count += find_jump(plain_fit(sample, FitSettings()), rows.iloc[sample.rows]) is not None
        return count

    assert found(noise=0.01, offsets=0, change=-0.05) >= 14
    assert found(noise=0.01, offsets=0, change=0) == 0
    assert found(noise=0.003, offsets=0.01, change=0) <= 3


def test_toy_runs_do_not_evict_a_study_whose_largest_runs_diverged():
    toys = pd.DataFrame({"params": [1e5, 1e5, 2e5], "tokens": [1e6, 2e6, 2e6], "loss": [0.3, 0.2, 0.1]})
    diverged = pd.DataFrame({"params": 1e9, "tokens": [2e10, 4e10], "loss": [9.0, 11.0]})
    points = read_points(pd.concat([GRID, toys, diverged]))

    assert_is_grid(points)
    assert points["left_out"].tolist()[20:] == [TOO_GOOD] * 3 + [DIVERGED] * 2


def test_a_corpus_that_only_some_rows_name_splits_them_if_it_explains_the_losses(store):
    for table in (GRID, GRID.assign(dataset="code", loss=0.6 * L)):
        import_points(table, store.experiment, tracking_uri=store.uri)
    assert usable(store.points()).groupby("study").size().to_dict() == {
        "dataset=code": 20,
        "dataset=unknown": 20,
    }

    assert set(read_points(noisy(GRID).assign(dataset=["web"] + [""] * 19))["study"]) == {""}
    assert set(read_points(noisy(two("dataset", "web", "", ratio=1)))["study"]) == {""}


def test_the_smallest_models_of_a_real_ladder_are_no_jump(ladder_csv):
    assert "jump" not in [each.name for each in sl_tracker.fit(ladder_csv, draws=20).diagnostics]
