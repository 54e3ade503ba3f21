"""`analyze` and `sl-tracker fit`: what they write, and where."""

import html
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import sl_tracker
from sl_tracker.analysis.study import slug
from sl_tracker.report import png
from sl_tracker.tracking.publishing.descriptions import escape_markdown
from tests.publishing.ladders import SIZES, Trunk, analysis_ids, current, log_ladder
from tests.stores import Store

NOTE = "mlflow.note.content"


def analyze(store, experiments="ladder", **options):
    return sl_tracker.analyze(experiments, tracking_uri=store.uri, draws=100, **options)


def test_each_call_is_one_run_whose_metrics_chart_every_refit_so_far(store, quick):
    log_ladder(store, SIZES[:4])
    first = analyze(store)
    Trunk(store, SIZES[4]).branch().end()
    fits = [first.fit, analyze(store).fit, analyze(store, flops="1e22").fit]
    last = store.runs("analysis")[2]
    metrics = {key.removeprefix("sl/fit/"): value for key, value in last.data.metrics.items()}
    assert metrics.items() >= fits[2].coefficients.items()
    assert metrics["standard_error/beta"] == fits[2].errors["beta"]
    assert metrics["optimum/params"] == pytest.approx(fits[2].optimum(1e22).params)

    def chart(name):
        return sorted(
            (m.step, m.value) for m in store.client.get_metric_history(last.info.run_id, f"sl/fit/{name}")
        )

    assert chart("alpha") == [(step, fit.coefficients["alpha"]) for step, fit in enumerate(fits, 1)]
    assert chart("points") == [(1, 16), (2, 20), (3, 20)]
    sizes = [size for _, size in chart("optimum/params_at_1e21")]
    assert sizes == pytest.approx([fit.optimum(1e21).params for fit in fits])


def test_the_description_has_the_verdict_and_the_experiment_keeps_its_own_words(ladder, quick):
    experiment = ladder.runs()[0].info.experiment_id
    ladder.client.set_experiment_tag(experiment, NOTE, "Our *ladder*. \\1")
    first = analyze(ladder)
    ladder.client.set_experiment_tag(
        experiment, NOTE, ladder.client.get_experiment(experiment).tags[NOTE] + " (Mo)"
    )
    second = analyze(ladder)
    tags = ladder.client.get_experiment(experiment).tags
    address = f"#/experiments/{experiment}/runs/{second.run_id}?workflowType=machine_learning"
    verdict = second.only.analysis.verdict
    answer = f"{verdict.caveat} {verdict.headline}".strip()
    assert tags[NOTE] == f"[{answer} · Latest analysis of ladder-law]({address})\n\nOur *ladder*. \\1 (Mo)"
    assert tags["sl.latest_analysis.ladder-law"] == second.run_id
    note = html.unescape(ladder.client.get_run(second.run_id).data.tags[NOTE])
    assert all(text in note for text in (verdict.headline, *verdict.lines, first.run_id, "report.html"))

    ladder.client.set_experiment_tag(experiment, NOTE, "x" * 4990)
    analyze(ladder)
    assert ladder.client.get_experiment(experiment).tags[NOTE] == "x" * 4990


@given(
    st.lists(st.sampled_from([*'\\`*_[]()<>&|~#!-+=:. \n"1a', "<b>", "&lt;", "https://a.b", "1. ", "    "]))
)
def test_any_text_stays_text_in_markdown(pieces):
    text = "".join(pieces) + "x"
    rendered = MarkdownIt().enable(["table", "strikethrough"]).render(escape_markdown(text))
    inner = rendered.removeprefix("<p>").removesuffix("</p>\n")
    assert ("<" in inner, html.unescape(inner)) == (False, " ".join(text.split()))


def test_names_that_differ_never_share_a_folder_or_a_model():
    names = ["a b", "a-b", "a/b", "a.b", "..", "", "模型", "模", "it's", "x" * 99, "x" * 100]
    slugs = [*map(slug, names), slug("a", "b")]
    assert len(set(slugs)) == len(slugs)
    assert all(each.replace("-", "").isalnum() and each.isascii() and len(each) < 70 for each in slugs)


def test_a_tag_gives_runs_their_study_and_studies_are_never_pooled(store, quick):
    odd = "it's <b>new</b>/v2"
    log_ladder(store, SIZES[:4])
    for params in SIZES[:3]:
        store.client.set_tag(Trunk(store, params).branch(factor=1.2).end().run_id, "sl.study", odd)
    result = analyze(store)
    assert [(outcome.study, len(outcome.analysis.fit.sample)) for outcome in result] == [("", 16), (odd, 12)]
    assert current(store) == result[""].run_id
    assert store.client.get_run(result[odd].run_id).data.params["sl.study"] == odd
    with pytest.raises(sl_tracker.InputError, match="several studies"):
        _ = result.fit
    assert analyze(store, study=odd).fit.study == odd


def test_several_experiments_are_one_table_and_each_points_to_the_analysis(store, quick):
    log_ladder(store, SIZES[:2])
    log_ladder(Store(store.uri, "more"), SIZES[2:])
    result = analyze(store, ["ladder", "more"])
    assert (len(result.fit.sample), analysis_ids(store)) == (20, [result.run_id])
    assert result.run_id in store.client.get_experiment_by_name("more").tags[NOTE]


def test_too_few_points_or_a_missing_experiment_write_nothing(store, cli):
    log_ladder(store, SIZES[:1])
    for name, message in (("ladder", "at least 2 model sizes"), ("lader", "it has 'ladder'")):
        for words in ([], ["--out", "folder"]):
            result = cli("fit", "--experiment", name, "--tracking-uri", store.uri, *words)
            assert (result.code, result.out, message in result.err) == (1, "", True)
    with pytest.raises(sl_tracker.TooFewPoints):
        analyze(store)
    assert analysis_ids(store) == store.client.search_registered_models() == []
    assert not Path("folder").exists()


def test_out_writes_a_folder_and_leaves_mlflow_alone(ladder, cli):
    Trunk(ladder, 3e9, name="big").evaluate([1e9, 2e9, 3e9], 1.2)
    result = cli("fit", "--experiment", "ladder", "--tracking-uri", ladder.uri, "--out", "it", "--json").json
    assert (result["report"], result["run_id"]) == (str(Path("it/report.html").absolute()), None)
    assert "big is at loss" in Path(result["report"]).read_text()
    assert pd.read_csv("it/tables/watch.csv")["off_track"].tolist() == [False, True, True]
    assert analysis_ids(ladder) == ladder.client.search_registered_models() == []


def test_a_table_alone_is_printed_and_nothing_is_written(cli, ladder_csv):
    table = pd.read_csv(ladder_csv)
    table.loc[0, "loss"] = float("nan")
    table.to_csv("points.csv", index=False)
    result, fit = cli("fit", "--csv", "points.csv", "--json").json, sl_tracker.fit("points.csv")
    assert [result[name] for name in ("coefficients", "errors", "objective", "holdout_error")] == [
        *(fit.coefficients, fit.errors, fit.objective, fit.holdout_error)
    ]
    assert result["optimum"]["params"] == pytest.approx(fit.optimum(result["optimum"]["flops"]).params)
    assert [row["run"] for row in result["left_out"]] == [table["run"][0]]
    assert fit.formula in cli("fit", "--csv", "points.csv").out
    assert [path.name for path in Path().iterdir()] == ["points.csv"]


def test_the_studies_of_a_table_get_a_folder_each(cli, ladder_csv, monkeypatch):
    monkeypatch.setattr(png, "write_png", lambda *_: None)
    table = pd.read_csv(ladder_csv)
    pd.concat([table, table.assign(study="../up"), table.head(2).assign(study="few")]).to_csv(
        "t.csv", index=False
    )
    result = cli("fit", "--csv", "t.csv", "--out", "out", "--draws", 50, "--json")
    assert [study["status"] for study in result.json["studies"]] == ["analyzed", "analyzed", "too few points"]
    assert sorted(path.parent.name for path in Path("out").glob("*/report.html")) == [
        "code_bytes",
        slug("../up"),
    ]


def test_the_imported_chinchilla_points_reach_the_known_optimum(store, cli, quick, published_data):
    pd.read_csv(published_data / "chinchilla.csv").query("not epoch_excluded").to_csv(
        "points.csv", index=False
    )
    where = ("--experiment", "ladder", "--tracking-uri", store.uri)
    cli("import", "points.csv", *where)
    result = cli("fit", *where, "--law", "chinchilla", "--flops", "5.76e23", "--json").json
    assert result["objective"] == pytest.approx(1.018274e-3, rel=1e-3)
    assert result["optimum"]["params"] == pytest.approx(70e9, rel=0.1)
    assert result["current"]
