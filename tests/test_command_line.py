import subprocess
import sys

import pytest

import sl_tracker
from sl_tracker.cli import flags
from sl_tracker.cli.main import COMMANDS
from sl_tracker.fitting import fit_settings
from sl_tracker.laws.published import PUBLISHED

HEAVY = {"mlflow", "torch", "matplotlib", "scipy", "pandas", "numpy"}
RUN = ("--params", "70B", "--tokens", "1.4T")


def loaded_by(*commands):
    script = f"""
import contextlib, sys
from sl_tracker.cli.main import main
for words in {commands!r}:
    with contextlib.suppress(SystemExit):
        assert main(words) == 0
print(*sys.modules)"""
    return HEAVY & set(
        subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1].split()
    )


def test_help_loads_nothing_heavy():
    assert loaded_by(["--help"], *([name, "--help"] for name in COMMANDS)) == set()


def test_a_saved_law_answers_without_the_slow_imports(ladder_csv):
    sl_tracker.fit(ladder_csv, draws=20).save("fit.json")
    commands = [["predict", "--fit", "fit.json", *RUN], ["plan", "--fit", "fit.json", "--flops", "1e18"]]
    assert loaded_by(*commands) == {"numpy", "pandas"}


def test_help_gives_the_librarys_own_choices_and_defaults(cli):
    assert (tuple(fit_settings.COUNTS), fit_settings.RESIDUALS) == (flags.COUNTS, flags.RESIDUALS)
    assert set(flags.PUBLISHED) == set(PUBLISHED)
    assert f"resamples (default: {fit_settings.FitSettings.draws})" in cli("fit", "--help").out


def test_every_public_name_exists():
    assert all(callable(getattr(sl_tracker, name)) for name in sl_tracker.__all__)


def test_every_source_of_a_law_gives_the_same_answer(cli, ladder_csv):
    fit = sl_tracker.fit(ladder_csv, law="chinchilla")
    fit.save("fit.json")
    typed = ",".join(f"{name}={value!r}" for name, value in fit.coefficients.items())
    sources = [("--csv", ladder_csv, "--law", "chinchilla"), ("--fit", "fit.json"), ("--coefficients", typed)]
    table, saved, given = (cli("predict", *RUN, *source, "--json").json for source in sources)
    assert table == saved
    assert table["low"] < table["loss"] < table["high"]
    assert (given["loss"], given["low"], given["high"]) == (pytest.approx(table["loss"]), None, None)


def test_a_far_forecast_is_called_a_bet(cli, ladder_csv):
    assert "This is a bet" in cli("predict", *RUN, "--csv", ladder_csv).out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--fit", "absent.json"], "no fit file"),
        (["--coefficients", "E=1,A=2"], "needs E, A, B, alpha, beta"),
        (["--coefficients", "E=1,A=2,B=3,alpha=-0.3,beta=0.3"], "alpha=-0.3 is not allowed"),
        (["--coefficients", "E=1,A=2,B=3,alpha=34,beta=28"], "alpha=34 is too steep"),
        (["--coefficients", "E=one"], "takes numbers"),
        (["--published", "hoffmann", "--law", "tied"], "--law applies when fitting"),
    ],
)
def test_a_bad_source_gets_one_line(cli, words, message):
    result = cli("predict", *RUN, *words)
    assert (result.code, result.out, result.err.count("\n")) == (1, "", 1)
    assert message in result.err


def test_a_narrow_output_encoding_is_no_error(ladder_csv, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    command = [sys.executable, "-m", "sl_tracker", "predict", *RUN, "--csv", ladder_csv, "--draws", "20"]
    assert b"This is a bet" in subprocess.check_output(command)
