"""A study keeps its series, its ledger and its alias, and MLflow shows one true answer for it."""

import html
import json
import random
import re
from pathlib import Path

import mlflow
import pandas as pd
import pytest

import sl_tracker
from sl_tracker.tracking.importer import import_points
from tests.publishing.ladders import BUDGETS, SIZES, Trunk, current, log_ladder, true_loss
from tests.publishing.test_stored_analyses import publish_sample
from tests.stores import Store

NOTE = "mlflow.note.content"


def experiment_of(store):
    return store.client.get_experiment_by_name(store.experiment)


def description(store):
    return html.unescape(experiment_of(store).tags.get(NOTE, ""))


def links(store):
    """The ids of the analyses that the experiment's description links to."""
    return re.findall(r"Latest analysis of [^\]]*\]\(#/experiments/\d+/runs/(\w+)", description(store))


def by_study(result):
    return {study["study"]: study for study in result.json["studies"]}


def ledger_of(store, run_id):
    folder = store.client.get_run(run_id).info.artifact_uri.removeprefix("file://")
    return json.loads(Path(folder, "ledger.json").read_text())["entries"]


def rename_experiment(store, name):
    store.client.rename_experiment(experiment_of(store).experiment_id, name)
    store.experiment = name


def tag_trunks(store, key, value, which=slice(None)):
    for trunk in store.runs("trunk")[which]:
        store.client.set_tag(trunk.info.run_id, key, value)


def load(store, rows, **options):
    import_points(pd.DataFrame(rows), store.experiment, tracking_uri=store.uri, **options)


def rows_of(sizes, factor=1.0, digits=12, **facts):
    return [
        {
            "run": f"n{n:.3g}",
            "params": n,
            "tokens": d,
            "loss": round(factor * true_loss(n, d), digits),
            **facts,
        }
        for n in sizes
        for d in BUDGETS[:3]
    ]


CHANGES = {
    "experiment renamed": lambda store: rename_experiment(store, "it's new"),
    "model renamed": lambda store: store.client.rename_registered_model("ladder-law", "Mo's law"),
    "study named": lambda store: tag_trunks(store, "sl.study", "main"),
    "most of it named": lambda store: tag_trunks(store, "sl.study", "main", slice(1, None)),
    "other data": lambda store: Trunk(store, 1e7, data="pile").branch([1e9]).end(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_series_of_the_released_version_survives(ladder, refit, change):
    stored = publish_sample(ladder)
    place = f"#/experiments/{experiment_of(ladder).experiment_id}/runs/{stored}?workflowType=machine_learning"
    old_link = f"[Latest analysis of ladder-law: With 1e20 FLOPs, train 977M parameters.]({place})"
    ladder.client.set_experiment_tag(experiment_of(ladder).experiment_id, NOTE, f"Ours.\n\n{old_link}")
    CHANGES[change](ladder)
    (now,) = (study for study in refit(ladder).json["studies"] if study["run_id"])
    (model,) = ladder.client.search_registered_models()
    assert (now["model_uri"], current(ladder, model.name)) == (f"models:/{model.name}/2", now["run_id"])
    assert (links(ladder), description(ladder).endswith("\n\nOurs.")) == ([now["run_id"]], True)
    assert len(ledger_of(ladder, now["run_id"])) == 4


def test_a_job_follows_its_study_and_its_model_to_their_new_names(store, refit):
    log_ladder(store, SIZES[:4], study="main")
    asked = ("--study", "main", "--model", "bytes")
    refit(store, *asked)
    store.client.rename_registered_model("bytes", "production")
    Trunk(store, 1e7, study="main", data="pile").branch([1e9]).end()
    result = refit(store, *asked).json
    assert (result["study"], result["model_uri"]) == ("main data=unknown", "models:/production/2")
    again = refit(store, "--study", "main", "--model", "production", "--seed", 1).json
    assert (again["model_uri"], links(store)) == ("models:/production/3", [again["run_id"]])

    log_ladder(store, SIZES[:4], study="other")
    refused = refit(store, "--study", "other", "--model", "production")
    assert (refused.code, "holds the law of the study 'main data=unknown'" in refused.err) == (1, True)


def test_an_experiment_that_takes_an_old_name_does_not_take_its_model(ladder, refit):
    first = refit(ladder).json["run_id"]
    rename_experiment(ladder, "archive")
    newcomer = Store(ladder.uri, "ladder")
    log_ladder(newcomer, SIZES[:4])
    assert (refit(newcomer).json["model_uri"], current(newcomer)) == ("models:/ladder-law-2/1", first)
    assert refit(newcomer).json["status"] == refit(ladder).json["status"] == "unchanged"


def test_another_model_has_its_own_series_and_the_study_still_has_one_link(ladder, refit):
    first, trial = refit(ladder).json, refit(ladder, "--model", "trial", "--seed", 1).json
    assert (refit(ladder).json["status"], current(ladder)) == ("unchanged", first["run_id"])
    assert links(ladder) == [trial["run_id"]]


@pytest.mark.parametrize("deleted", ["model", "version"])
def test_a_trial_names_its_model_and_gives_the_link_back_when_that_is_deleted(ladder, refit, deleted):
    tag_trunks(ladder, "sl.study", "main")
    first = refit(ladder).json["run_id"]
    refit(ladder, "--study", "main", "--model", "trial", "--max-params", "1B")
    assert "Latest analysis of main in trial]" in description(ladder)
    if deleted == "model":
        ladder.client.delete_registered_model("trial")
    else:
        ladder.client.delete_model_version("trial", "1")
    assert refit(ladder).json["status"] == "unchanged"
    assert links(ladder) == [first] == [current(ladder, "ladder-law.main")]
    assert "trial" not in description(ladder)


@pytest.mark.parametrize("more", [[], [2e9]])
def test_a_study_that_is_named_by_importing_it_again_keeps_its_series(store, refit, more):
    for sizes in (SIZES[:4], SIZES):
        load(store, rows_of(sizes))
        refit(store)
    old = store.runs("point")
    load(store, rows_of([*SIZES, *more]), study="web")
    refit(store)
    for run in old:
        store.client.delete_run(run.info.run_id)
    result = by_study(refit(store))["web"]
    assert result["model_uri"] == "models:/ladder-law/3"
    assert links(store) == [current(store)] == [result["run_id"]]
    assert len(ledger_of(store, result["run_id"])) == 3 + 3 * len(more)
    assert "joined those of ladder-law." in store.client.get_registered_model("ladder-law.web").description
    again = refit(store)
    assert (again.code, again.json["status"], again.json["run_id"]) == (0, "unchanged", result["run_id"])


def test_copies_that_join_a_larger_study_do_not_take_it_over(store, refit):
    load(store, rows_of(SIZES[:4]), study="a")
    refit(store)
    old = store.runs("point")
    load(store, rows_of([size * 1.5 for size in SIZES]), study="b")
    load(store, rows_of(SIZES[:4]), study="b")
    refit(store)
    for run in old:
        store.client.delete_run(run.info.run_id)
    assert by_study(refit(store))["b"]["model_uri"] == "models:/ladder-law.b/1"


@pytest.mark.parametrize("delete_analysis", [False, True])
def test_drift_ends_when_the_points_of_the_law_that_missed_are_gone(store, refit, delete_analysis):
    load(store, [row | {"loss": row["loss"] * (row["params"] / 1e10) ** 0.02} for row in rows_of(SIZES)])
    first, old = refit(store).json["run_id"], store.runs("point")
    load(store, rows_of(SIZES))
    assert "drift of points" in [warning["name"] for warning in refit(store).json["warnings"]]
    for run_id in [run.info.run_id for run in old] + [first] * delete_analysis:
        store.client.delete_run(run_id)
    result = refit(store)
    assert (result.code, result.json["caveat"], "drift" in description(store)) == (0, "", False)
    assert not [warning for warning in result.json["warnings"] if "drift" in warning["name"]]


def test_studies_that_are_pooled_leave_one_link_and_say_where_the_other_went(store, refit):
    log_ladder(store, SIZES[:4], study="a")
    log_ladder(store, [size * 1.5 for size in SIZES[:3]], study="b")
    refit(store)
    tag_trunks(store, "sl.study", "a")
    pooled = refit(store)
    assert (pooled.code, links(store)) == (3, [current(store, "ladder-law.a")])
    assert "joined those of ladder-law.a" in store.client.get_registered_model("ladder-law.b").description
    assert (refit(store).code, store.runs("overview")) == (0, [])


def test_rows_that_are_imported_again_are_no_forecasts_but_another_seed_is(store, refit):
    load(store, rows_of(SIZES))
    refit(store)
    for factor, digits in ((1, 3), (1.002, 12)):
        old = store.runs("point")
        load(store, rows_of(SIZES, factor, digits), study="named")
        for run in old:
            store.client.delete_run(run.info.run_id)
        result = by_study(refit(store))["named"]
        assert (ledger_of(store, result["run_id"]), current(store)) == ([], result["run_id"])
    load(store, rows_of(SIZES[:1], 1.0005, seed=2), study="named")
    assert len(ledger_of(store, refit(store).json["run_id"])) == 3


def test_a_withdrawn_law_says_so_everywhere_until_its_points_return(ladder, cli, monkeypatch):
    monkeypatch.setattr("sl_tracker.report.png.write_png", lambda *_: None)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", ladder.uri)
    words, client = ("--experiment", "ladder", "--draws", 50), ladder.client
    first = cli("refit", *words, "--json").json
    tag_trunks(ladder, "sl.left_out", "a bug", slice(1, None))
    for command in ("refit", "refit", "fit"):
        result = cli(command, *words)
        assert (result.code, "ladder-law/1 is withdrawn: 80% of its points" in result.out) == (3, True)
        assert "gives no law.\nNot analyzed again: too few points" in result.out
    run, version = client.get_run(first["run_id"]), client.get_model_version_by_alias("ladder-law", "current")
    model = client.get_registered_model("ladder-law")
    for text in (
        description(ladder),
        run.info.run_name,
        run.data.tags[NOTE],
        version.description,
        model.description,
    ):
        assert (text.lstrip("[*").startswith("Withdrawn"), text.count("Withdrawn")) == (True, 1)
    assert "train" not in description(ladder)
    page = Path(first["report"]).read_text()
    assert (page.count(">Withdrawn: 80%"), "Passes its checks" in page) == (1, False)
    with pytest.warns(UserWarning, match="withdrawn"):
        mlflow.pyfunc.load_model("models:/ladder-law@current")
    with pytest.raises(sl_tracker.TooFewPoints, match="withdrawn"):
        sl_tracker.analyze("ladder")

    tag_trunks(ladder, "sl.left_out", "no")
    back = cli("refit", *words, "--json")
    assert (back.code, back.json["model_uri"], back.json["current"]) == (0, "models:/ladder-law/2", True)
    assert "Withdrawn" not in description(ladder) + client.get_registered_model("ladder-law").description


def test_a_law_whose_runs_were_removed_for_good_is_withdrawn(ladder, refit):
    refit(ladder)
    for run in ladder.runs("trunk") + ladder.runs("point"):
        ladder.client._tracking_client.store._hard_delete_run(run.info.run_id)  # As `mlflow gc` does.
    result = refit(ladder)
    assert (result.code, result.json["status"]) == (3, "withdrawn")
    assert description(ladder).startswith("[Withdrawn: all of its points")
    ladder.client.delete_run(ladder.runs("analysis")[0].info.run_id)
    assert (refit(ladder).code, description(ladder)) == (0, "")


def test_a_law_that_keeps_the_alias_without_its_points_is_withdrawn(ladder, refit):
    refit(ladder)
    tag_trunks(ladder, "sl.left_out", "a bug", slice(1, 4))
    result = refit(ladder).json
    assert (result["current"], "ladder-law/1 is withdrawn: 60%" in result["caveat"]) == (False, True)
    assert "sl.withdrawn" in ladder.client.get_model_version_by_alias("ladder-law", "current").tags
    assert re.match(r"\[This fit failed its checks[^\n]* train ", description(ladder))


def test_a_job_that_fails_for_its_own_reasons_withdraws_nothing(ladder, refit):
    refit(ladder)
    tag_trunks(ladder, "sl.left_out", "a bug", slice(1))
    Path(ladder.runs("analysis")[0].info.artifact_uri.removeprefix("file://"), "ledger.json").write_text("{")
    assert (refit(ladder).code, "Withdrawn" in description(ladder)) == (1, False)


def test_the_model_says_what_it_is_and_keeps_the_teams_words(store, refit, monkeypatch):
    log_ladder(store, SIZES[:4], study="main")
    headline = sl_tracker.analyze("ladder", tracking_uri=store.uri, draws=50).only.analysis.verdict.headline
    client, name = store.client, "ladder-law.main"
    assert headline in client.get_model_version(name, "1").description
    client.update_registered_model(name, client.get_registered_model(name).description + "\n\nAsk Mo.")
    client.rename_registered_model(name, "ours")
    refit(store)
    text = client.get_registered_model("ours").description
    assert ("the study main in ladder" in text, "N, in parameters" in text, text[-7:]) == (
        True,
        True,
        "Ask Mo.",
    )
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.uri)
    forecast = eval(re.search(r"```python\n(.*)\n", text)[1])
    assert forecast["loss"][0] == pytest.approx(true_loss(7e9, 2e12), rel=0.1)


def test_several_studies_get_one_overview_and_names_that_differ_at_once(store, refit):
    for data, factor in (("c4", 1.0), ("pile", 1.1)):
        load(store, rows_of(SIZES[:4], factor), study=f"a long name that they share {data}")
    result = refit(store)
    assert [run.info.run_name[:8] for run in store.runs("analysis")] == ["#1 c4 la", "#1 pile "]
    load(store, rows_of(SIZES[4:]), study="a long name that they share c4")
    result = refit(store, "--study", "a long name that they share c4")
    (overview,) = store.runs("overview")
    page = Path(result.json["overview"]).read_text()
    assert len(links(store)) == 2 and all(run_id in page for run_id in links(store))
    assert overview.info.run_id in description(store)
    assert refit(store).json["overview"] == result.json["overview"]


class Team:
    """Does random things to two studies, and knows what must be true of each whatever it is called."""

    def __init__(self, store, seed):
        self.store, self.random, self.steps = store, random.Random(seed), []
        self.sizes = {"c4": [], "pile": []}
        # For each corpus: the id of its series, its last analysis, and the results that it has forecast.
        self.series, self.last, self.forecast = {}, {}, {"c4": set(), "pile": set()}
        self.names, self.withdrawn = {"c4": "", "pile": ""}, set()
        self.arrived, self.digits = {"c4": set(), "pile": set()}, 12
        self.add("c4", 4)

    def points(self, data):
        return [run for run in self.store.runs("point") if data in run.data.params.values()]

    def load(self, data, sizes):
        rows = rows_of(sizes, 1 if data == "c4" else 1.2, self.digits, dataset=data)
        load(self.store, rows, study=self.names[data] or None)
        for run in self.points(data):
            self.store.client.set_tag(run.info.run_id, "sl.data", data)

    def add(self, data, count=1):
        if data in self.withdrawn:
            return
        count = count if self.sizes[data] else 4
        sizes = [round(1e7 * 2.2 ** (len(self.sizes[data]) + step)) for step in range(count)]
        self.sizes[data] += sizes
        self.load(data, sizes)
        self.arrived[data] |= {(size, tokens) for size in sizes for tokens in BUDGETS[:3]}

    def import_again_rounded(self, data):
        if self.digits > 3 and self.sizes[data] and data not in self.withdrawn:
            old, self.digits = self.points(data), min(self.digits, 6) - 1
            self.load(data, self.sizes[data])
            for run in old:
                self.store.client.delete_run(run.info.run_id)

    def name_study(self, data):
        self.names[data] = self.random.choice(["main", "v2", "it's <new>"])
        for run in self.points(data):
            self.store.client.set_tag(run.info.run_id, "sl.study", self.names[data])

    def leave_out_or_bring_back(self, data):
        if data in self.last:
            self.withdrawn ^= {data}
            for run in self.points(data):
                self.store.client.set_tag(run.info.run_id, "sl.left_out", str(data in self.withdrawn))

    def rename_experiment(self, _):
        rename_experiment(self.store, f"ladder {len(self.steps)}")

    def rename_model(self, _):
        if models := self.store.client.search_registered_models():
            self.store.client.rename_registered_model(self.random.choice(models).name, f"m{len(self.steps)}")

    def delete_a_point(self, data):
        if len(self.sizes[data]) > 4 and data in self.last and not self.arrived[data]:
            self.store.client.delete_run(self.points(data)[0].info.run_id)

    def act(self):
        actions = "add add import_again_rounded name_study leave_out_or_bring_back rename_experiment"
        step = self.random.choice([*actions.split(), "rename_model", "delete_a_point"])
        self.steps.append((step, self.random.choice(["c4", "c4", "pile"])))
        getattr(self, step)(self.steps[-1][1])

    def check(self, result):
        client, analyses = self.store.client, self.store.runs("analysis")
        data_of = {run.info.run_id[:12]: data for data in self.sizes for run in self.points(data)}
        for run in analyses:
            if data := {data_of.get(key) for key in run.data.tags["sl.points"].split()} - {None}:
                (data,) = data
                assert self.series.setdefault(data, run.data.tags["sl.series"]) == run.data.tags["sl.series"]
        assert (
            len(client.search_registered_models()) == len(self.series) == sum(map(bool, self.sizes.values()))
        )
        for data, series in self.series.items():
            runs = [run for run in analyses if run.data.tags["sl.series"] == series]
            assert [int(run.data.params["sl.number"]) for run in runs] == list(range(1, len(runs) + 1))
            assert ("sl.withdrawn" in runs[-1].data.tags) == (data in self.withdrawn)
            if data not in self.withdrawn:
                self.forecast[data] |= self.arrived[data] if data in self.last else set()
                self.arrived[data] = set()
            self.last[data] = runs[-1].info.run_id
            entries = ledger_of(self.store, self.last[data])
            assert sorted((each["params"], each["tokens"]) for each in entries) == sorted(self.forecast[data])
            (version,) = client.search_model_versions(f"run_id = '{self.last[data]}'")
            passed = [run.info.run_id for run in runs if run.data.tags["sl.checks"] == "passed"]
            assert current(self.store, version.name) == passed[-1]
        assert sorted(links(self.store)) == sorted(self.last.values())
        assert description(self.store).count("[Withdrawn") == len(self.withdrawn)
        assert result.code == 3 if self.withdrawn else result.code in (0, 3)


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 21, 23])
def test_any_sequence_of_imports_tags_renames_and_deletions(store, refit, seed):
    team = Team(store, seed)
    for _ in range(7):
        result = refit(store, "--draws", 30)
        print(team.steps, result.err, [(each["study"], each["status"]) for each in result.json["studies"]])
        team.check(result)
        for _ in range(team.random.randint(1, 3)):
            team.act()
    refit(store)
    before = [run.to_dictionary() for run in store.runs()], description(store)
    assert {each["status"] for each in refit(store).json["studies"]} <= {
        "unchanged",
        "withdrawn",
        "too few points",
    }
    assert ([run.to_dictionary() for run in store.runs()], description(store)) == before


def test_a_law_in_size_alone_keeps_a_ledger_of_real_forecasts(store, refit):
    def rows(sizes, digits=12):
        return [{"params": size, "loss": round(true_loss(size, 1e10), digits)} for size in sizes]

    load(store, rows([*SIZES, 5e7]))
    refit(store)
    load(store, rows(SIZES, 4) + rows([2e9]))
    for seed in (1, 2):
        result = refit(store, "--seed", seed)
        assert result.json, result.err
        assert [entry["params"] for entry in ledger_of(store, result.json["run_id"])] == [2e9]
