"""The four published studies of further inputs. docs/benchmarks.md has the figures."""

from benchmarks import inputs as benchmark


def test_regmix_is_ranked_from_a_quarter_of_its_runs_as_well_as_lightgbm_ranks_it_from_all(published_data):
    for _, small, middle, large, held in benchmark.regmix(published_data):
        assert (small > 0.9901, middle > 0.9857, large >= 0.95, held >= 0.9) == (True,) * 4


def test_each_loss_of_five_domains_is_forecast_at_four_sizes(published_data):
    rows = list(benchmark.sld_mixture(published_data))
    assert len(rows) == 5
    assert all(r_squared > 0.988 and held >= 0.9 for _, r_squared, held in rows)


def test_the_largest_routed_models_are_forecast(published_data):
    rows = list(benchmark.routing(published_data))
    assert all(r_squared > 0.89 for _, r_squared, *_ in rows[:3])
    assert all(r_squared > 0.773 and held >= 0.9 for _, r_squared, *_, held in rows)
    assert all(largest < 0.01 for *_, largest, _ in rows[-3:])


def test_steplaws_best_setting_and_its_loss_are_forecast_for_the_hidden_size(published_data):
    rows = list(benchmark.steplaw(published_data))
    assert len(rows) == 2
    assert all(excess <= 0.0016 and most < 0.005 and held >= 0.9 for _, excess, _, most, held in rows)
