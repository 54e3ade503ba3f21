"""The forecast of a study that runs itself is published before its report is drawn."""

from sl_tracker.fitting.fit_settings import FitSettings
from sl_tracker.tracking.study_publication import draw_report, publish_study
from tests.publishing.ladders import analysis_ids, current


def publish(store, draw_later):
    run_ids = store.points()["run_id"]
    return publish_study(store.uri, store.experiment, run_ids, None, FitSettings(draws=100), draw_later)


def files(store, outcome):
    return {file.path for file in store.client.list_artifacts(outcome.run_id)}


def test_the_law_is_on_show_at_once_and_its_report_follows(ladder):
    first, rival = publish(ladder, draw_later=True), publish(ladder, draw_later=True)
    draw_report(ladder.uri, rival)

    assert current(ladder) == first.run_id == rival.run_id
    assert {"fit.json", "model", "tables"} <= files(ladder, first)
    assert "report.html" not in files(ladder, first)

    draw_report(ladder.uri, first)

    assert {"fit.json", "model", "tables", "figures", "report.html"} <= files(ladder, first)
    assert publish(ladder, draw_later=False).status == "unchanged"


def test_an_analysis_whose_driver_died_before_its_report_is_made_anew(ladder, quick):
    undrawn = publish(ladder, draw_later=True)

    assert publish(ladder, draw_later=False).status == "analyzed"
    assert analysis_ids(ladder) == [undrawn.run_id, current(ladder)]
