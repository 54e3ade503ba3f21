"""Tables as people save them. Each gives the right points, or advice that leads to them when followed."""

import json
import re
import shlex

import numpy as np
import pandas as pd
import pytest

import sl_tracker
from sl_tracker import InputError, read_points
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
