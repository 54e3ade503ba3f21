"""The report as a lead meets it: through the UI of a real MLflow server, in Chromium."""

import sl_tracker
from sl_tracker.points.sizes import format_size
from sl_tracker.tracking.importer import import_points
from tests.report.studies import AWKWARD_NAMES, DRAWS, click_point, complaints_of, grid, tile, two_recipes


def follow(context, link, **how):
    with context.expect_page() as opened:
        link.click(**how)
    return opened.value


def test_from_the_experiment_to_the_report_to_a_run(browser, served_store):
    store, name = served_store, AWKWARD_NAMES[0]
    points = grid(4, 4).replace({"run": {"trunk-0": name}})
    # The address that a scheduled job knows is often not the reader's.
    options = {"tracking_uri": store.uri, "draws": DRAWS, "ui_url": "http://mlflow.invalid"}
    for rows in (points[:-2], points):
        import_points(rows, store.experiment, tracking_uri=store.uri)
        analysis = sl_tracker.analyze(store.experiment, **options).only.analysis
    experiment_id = store.client.get_experiment_by_name(store.experiment).experiment_id

    context = browser.new_context(viewport={"width": 1440, "height": 900})
    context.set_default_timeout(60_000)
    complaints = complaints_of(context)
    experiment = context.new_page()
    experiment.goto(f"{store.uri}/#/experiments/{experiment_id}/runs?workflowType=machine_learning")
    run = follow(context, experiment.get_by_role("link", name=analysis.verdict.headline))
    experiment.close()
    run.get_by_text(analysis.verdict.headline).first.wait_for()
    page = follow(context, run.get_by_role("link", name="Open the report"))
    run.close()
    report = page.wait_for_selector("iframe.mlflow-html-iframe").content_frame()
    report.wait_for_selector("body[data-ready]")

    assert report.inner_text("h1") == analysis.verdict.headline
    assert "2 points added" in report.inner_text("#changes")
    assert "of 2 held" in report.inner_text("#backtests")
    report.click("text=Try another budget")
    assert 0 <= report.evaluate("document.getElementById('lab').getBoundingClientRect().top") < 100
    for slider in ("budget", "served", "worth", "size"):
        before = tile(report, "loss")
        report.press(f"[name={slider}]", "PageUp")
        assert tile(report, "loss") != before, slider

    report.fill("[name=dollars]", "50k")
    for field in ("served_tokens", "params"):
        report.fill(f"[name={field}]", "")
    report.fill("[name=quality]", "1")
    report.press("[name=quality]", "Enter")
    assert tile(report, "size") == format_size(sl_tracker.plan(analysis.fit, dollars=50_000).params)
    report.click("#lab-copy")
    assert report.inner_text("#lab-copy") == "Copied"
    report.click("#theme")
    assert report.evaluate("getComputedStyle(document.body).colorScheme") == "dark"

    # A plain click may open nothing from the viewer's frame, so it offers the address.
    report.click("#changes a.run")
    assert report.input_value("#card input").startswith(f"{store.uri}/#/experiments/")
    report.click("#card a")
    assert report.inner_text("#card .address button") == "Copied"
    report.click("#card-close")

    first = analysis.fit.residuals.reset_index().query("run == @name").iloc[:1]
    click_point(page, report, "surface", int(first.index[0]))
    assert name in report.text_content("#card-name")
    point = follow(context, report.locator("#card a"), modifiers=["ControlOrMeta"])
    point.get_by_text(first["run_id"].item(), exact=True).wait_for()
    point.get_by_role("heading", name=first["name"].item()).wait_for()

    context.close()
    # MLflow's own page logs a few, such as a 404 for the current user where there is no login.
    assert [text for address, text in complaints if not address.startswith(store.uri)] == []


def test_from_the_overview_to_a_report(browser, served_store):
    store, points = served_store, two_recipes("base", "better")
    import_points(points, store.experiment, tracking_uri=store.uri)
    options = {"tracking_uri": store.uri, "draws": DRAWS, "ui_url": "http://mlflow.invalid", "flops": 1e21}
    outcomes = sl_tracker.analyze(store.experiment, **options)

    context = browser.new_context(viewport={"width": 1440, "height": 900})
    context.set_default_timeout(60_000)
    page = context.new_page()
    page.goto(outcomes.overview.replace("http://mlflow.invalid", store.uri))
    overview = page.wait_for_selector("iframe.mlflow-html-iframe").content_frame()
    overview.wait_for_selector("body[data-ready]")
    fits = {outcome.study: outcome.analysis.fit for outcome in outcomes}
    multiplier = sl_tracker.compare(fits, flops=1e21).table["multiplier"].item()
    assert f"{multiplier:.3g}×" in overview.locator("table").first.inner_text()

    link = overview.get_by_role("link", name="better")
    link.click()
    assert overview.input_value("#card input").startswith(f"{store.uri}/#/experiments/")
    opened = follow(context, link, modifiers=["ControlOrMeta"])
    report = opened.wait_for_selector("iframe.mlflow-html-iframe").content_frame()
    assert report.inner_text("h1") == outcomes["better"].analysis.verdict.headline
    context.close()
