from pathlib import Path

import pytest

from sl_tracker.errors import InputError, TooFewPoints
from sl_tracker.points.exclusions import IN_PROGRESS, NOT_BEST_SETTING
from sl_tracker.points.table import one_study
from sl_tracker.tracking import keys
from sl_tracker.tracking.reading.experiments import Experiments, load_points
from sl_tracker.tracking.reading.histories import read_histories
from sl_tracker.tracking.spool.destination import Destination
from sl_tracker.tracking.spool.files import Header
from tests.flaky_proxy import FlakyProxy


def log_trunk(store, name, *, params=1e6, budgets=(1000, 2000), end=False, problem="", trunk=None, **facts):
    """Logs as the sender does; `end` is None for a trunk still running and True for one that failed."""
    experiment = facts.pop("experiment", store.experiment)
    header = Header(trunk or name, store.uri, experiment, "", "", name, True, 1)
    send = Destination(store.client, header).send
    send([{"kind": "facts", "time": 1, "facts": {"params": str(params), **facts}}])
    for step in (10, 20):
        curve = {"loss": 40 / step, "tokens": 100.0 * step, "flops": 700.0 * params * step}
        send([{"kind": "metrics", "time": step, "step": step, "metrics": curve}])
    for budget in budgets:
        metrics = {"params": params, "tokens": budget, "flops": 7 * params * budget, "loss": 2 + 500 / budget}
        point = {"budget": budget, "step": 1, "metrics": metrics | {"acc@1": 0.5}, "facts": facts}
        send([{"kind": "point", "time": budget, "problem": problem, **point}])
    if end is not None:
        send([{"kind": "end", "time": 9000, "failed": end}])


def run_id(store, name):
    return next(run.info.run_id for run in store.runs() if run.info.run_name == name)


def reasons(points):
    return dict(zip(points["name"], points["left_out"], strict=True))


def test_a_point_has_its_own_numbers_facts_and_scores(store):
    log_trunk(store, "a", budgets=[1000], lr="0.003", non_embedding_params="900000", device="H100")

    [row] = store.points().to_dict("records")

    expected = {"run": "a", "name": "a @ 1k", "params": 1e6, "tokens": 1000, "flops": 7e9, "loss": 2.5}
    expected |= {"lr": 0.003, "non_embedding_params": 9e5, "device": "H100", "acc@1": 0.5, "left_out": ""}
    expected |= {"annealed": True, "logged_at": 1.0, "run_id": run_id(store, "a @ 1k"), "study": ""}
    assert {name: row[name] for name in expected} == expected


def test_every_run_that_does_not_count_is_listed_with_its_reason(store):
    client = store.client
    for name in ("gone", "halved", "cut"):
        log_trunk(store, name, budgets=[1000])
    log_trunk(store, "running", budgets=[1000], end=None)
    log_trunk(store, "crashed", budgets=[1000], end=True)
    log_trunk(store, "young", budgets=[], end=None)
    log_trunk(store, "blown", budgets=[1000], problem="diverged")
    log_trunk(store, "negative", budgets=[1000], params=-1.0)
    client.delete_run(run_id(store, "gone"))
    client.delete_run(run_id(store, "halved @ 1k"))
    client.update_run(run_id(store, "cut @ 1k"), "RUNNING")
    experiment_id = store.runs()[0].info.experiment_id
    notebook = client.create_run(experiment_id, run_name="notebook")
    for key in ("params", "tokens", "loss"):
        client.log_metric(notebook.info.run_id, key, 5000)
    client.create_run(experiment_id, tags=keys.marks(keys.ANALYSIS))

    assert reasons(store.points()) == {
        "running @ 1k": "",
        "crashed @ 1k": "",
        "gone @ 1k": "its trunk was deleted",
        "halved @ 1k": "deleted",
        "cut @ 1k": "unfinished: its status is running",
        "young": "unfinished: no annealed point yet",
        "blown @ 1k": "diverged",
        "negative @ 1k": "its params is -1.0, and must be a positive number",
        "notebook": "not logged by sl-tracker, and its keys are not mapped",
    }


def test_tags_on_a_trunk_apply_to_its_branches_unless_a_branch_has_its_own(store):
    log_trunk(store, "a", study="c4")
    log_trunk(store, "b", study="c4")
    store.client.set_tag(run_id(store, "a"), "sl.left_out", "bad node")
    store.client.set_tag(run_id(store, "a @ 2k"), "sl.left_out", "false")
    store.client.set_tag(run_id(store, "b"), "sl.study", "pile")
    store.client.set_tag(run_id(store, "b @ 2k"), "sl.study", "c4")

    points = store.points().set_index("name").sort_index()

    assert points["left_out"].tolist() == ["tagged sl.left_out: bad node", "", "", ""]
    assert points["study"].tolist() == ["c4", "c4", "pile", "c4"]


@pytest.mark.parametrize("fact", ["data", "tokenizer", "validation_set"])
def test_runs_whose_facts_differ_are_not_pooled_until_a_tag_says_they_agree(store, fact):
    log_trunk(store, "a", study="s", **{fact: "one"})
    log_trunk(store, "b", study="s")
    log_trunk(store, "failed", study="s", problem="diverged", **{fact: "one"})
    with pytest.raises(InputError, match=f"2 studies.*'s {fact}=one', 's {fact}=unknown'"):
        one_study(store.points(), None)

    store.client.set_tag(run_id(store, "b"), f"sl.{fact}", "one")
    assert set(store.points()["study"]) == {"s"}


def test_trunks_of_one_name_in_several_experiments_stay_apart(store):
    log_trunk(store, "same", trunk="a")
    log_trunk(store, "same", trunk="b", experiment="more")

    points = store.points(["ladder", "more", "ladder"])

    assert sorted(points.groupby("run").size()) == [2, 2]


def test_a_twin_left_by_a_lost_answer_is_not_a_second_point(store):
    log_trunk(store, "a", budgets=[1000])
    for run in store.runs():
        store.client.create_run(run.info.experiment_id, tags=run.data.tags)

    assert reasons(store.points()) == {"a @ 1k": ""}


def test_another_metric_can_stand_for_the_loss(store):
    log_trunk(store, "a", budgets=[1000])

    [row] = store.points(columns={"loss": "acc@1"}).to_dict("records")

    assert (row["loss"], row["acc@1"], row["original_loss"]) == (0.5, 0.5, 2.5)
    with pytest.raises(InputError, match=r"no point has 'bpb' to use as loss; they have acc@1"):
        store.points(columns={"loss": "bpb"})
    with pytest.raises(InputError, match="'los' is not a column"):
        store.points(columns={"los": "acc@1"})


def test_missing_deleted_empty_and_newer_experiments_get_messages(store):
    experiment_id = store.client.create_experiment("ladder")
    with pytest.raises(InputError, match=r"no experiment 'lader'.*it has 'ladder'"):
        store.points("lader")
    with pytest.raises(TooFewPoints, match="no training runs yet"):
        store.points()
    store.client.create_run(experiment_id, tags={keys.KIND: "point", keys.SCHEMA: "2"})
    with pytest.raises(InputError, match=r"version 2.*upgrade"):
        store.points()
    store.client.delete_experiment(experiment_id)
    with pytest.raises(InputError, match="is deleted"):
        store.points()


def test_runs_come_by_pages_with_no_request_for_each(server, served_store, monkeypatch):
    log_trunk(served_store, "a", budgets=range(1000, 8000, 1000))
    monkeypatch.setattr("sl_tracker.tracking.client.PAGE_SIZE", 3)

    with FlakyProxy(server.uri) as proxy:
        points = load_points(served_store.experiment, tracking_uri=proxy.uri)

    assert sorted(points["tokens"]) == list(range(1000, 8000, 1000))
    assert [path.split("?")[0].rpartition("/")[2] for path in proxy.paths] == ["get-by-name"] + ["search"] * 3


def curves_of(store, **options):
    return read_histories(Experiments.read(store.experiment, store.uri, None, False), **options)


def test_curves_hold_the_later_value_of_a_step_that_a_resumed_trunk_repeated(store):
    log_trunk(store, "a")
    store.client.log_metric(run_id(store, "a"), "sl/trunk/loss", 1.5, timestamp=99, step=20)

    curves = curves_of(store)

    assert curves[["run", "step", "tokens", "loss"]].to_numpy().tolist() == [
        ["a", 10, 1000, 4.0],
        ["a", 20, 2000, 1.5],
    ]
    assert not curves["annealed"].any()


def test_curves_are_those_of_running_trunks_and_of_others_across_the_sizes(store):
    for size in range(1, 5):
        log_trunk(store, f"s{size}", params=size * 1e6, budgets=[1000])
    log_trunk(store, "big", params=1e9, budgets=[], end=None)
    log_trunk(store, "other", params=1e9, budgets=[], end=None, tokenizer="bytes")

    curves = curves_of(store, study="", limit=3)

    assert dict(zip(curves["run"], curves["running"], strict=True)) == {"big": True, "s1": False, "s4": False}
    assert set(curves_of(store, study="tokenizer=bytes")["run"]) == {"other"}
    assert curves_of(store, study="none").empty


def test_a_sweep_of_one_groups_rate_keeps_only_its_best_setting(store):
    for name, rate in (("slow", "0.01"), ("fast", "0.02")):
        log_trunk(store, name, budgets=[1000], lr="0.003", lr_group_0="0.003", lr_group_1=rate)
    store.client.log_metric(run_id(store, "fast @ 1k"), "sl/point/loss", 2.4, step=2)
    points = store.points().set_index("run")
    assert points["lr_group_1"].to_dict() == {"slow": 0.01, "fast": 0.02}
    assert points["left_out"].to_dict() == {"slow": NOT_BEST_SETTING, "fast": ""}


def test_a_forked_trunk_is_a_trunk_of_its_own(store):
    log_trunk(store, "parent", budgets=[1000])
    log_trunk(store, "fork", budgets=[2000])
    store.client.set_tag(run_id(store, "fork"), keys.FORKED_FROM, "parent")
    store.client.set_tag(run_id(store, "fork"), keys.FORKED_FROM_RUN, run_id(store, "parent"))
    store.client.set_tag(run_id(store, "parent"), "sl.left_out", "bad node")
    assert store.points().query("left_out == ''")["run"].tolist() == ["fork"]


def test_loading_points_writes_nothing_and_can_choose_a_study(store):
    log_trunk(store, "a", study="c4")
    log_trunk(store, "b", study="pile")
    database = Path(store.uri.removeprefix("sqlite:///"))
    before = database.read_bytes()
    assert set(load_points("ladder", tracking_uri=store.uri, study="pile")["run"]) == {"b"}
    assert database.read_bytes() == before


def test_a_running_trunk_lists_the_budgets_that_it_has_still_to_reach(store):
    for name, end in (("running", None), ("stopped", True)):
        log_trunk(store, name, budgets=[1000], end=end)
        store.client.log_param(run_id(store, name), "sl.budgets", "1000 4000 8000")

    points = store.points()

    pending = points[points["left_out"].isin(IN_PROGRESS)]
    assert pending[["run", "params", "tokens"]].to_numpy().tolist() == [
        ["running", 1e6, 4000],
        ["running", 1e6, 8000],
    ]
    assert len(points) == 4
