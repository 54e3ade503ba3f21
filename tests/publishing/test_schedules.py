"""The files in examples/schedule, the settings file, and the loop."""

import configparser
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from sl_tracker.cli import jobs as command
from tests.publishing.ladders import BUDGETS, SIZES, Trunk, analysis_ids, current, log_ladder, true_loss

EXAMPLES = Path(__file__).parents[2] / "examples" / "schedule"


def installed(name):
    """An example, with its paths changed to this checkout's."""
    text = (EXAMPLES / name).read_text().replace("/etc/sl-tracker/", f"{EXAMPLES}/")
    return text.replace("/opt/sl-tracker/bin", str(Path(sys.executable).parent))


def systemd_command():
    unit = configparser.ConfigParser()
    unit.read_string(installed("sl-tracker-refit.service"))
    return shlex.split(unit["Service"]["ExecStart"])


def kubernetes_command():
    pod = yaml.safe_load(installed("cronjob.yaml"))["spec"]["jobTemplate"]["spec"]["template"]["spec"]
    (container,), (volume,) = pod["containers"], pod["volumes"]
    assert container["volumeMounts"] == [
        {"name": volume["name"], "mountPath": "/etc/sl-tracker", "readOnly": True}
    ]
    return container["command"]


def test_each_scheduler_runs_the_job_and_cron_speaks_only_of_trouble(
    ladder, cli, quick, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", ladder.uri)
    for (program, *words), status in ((systemd_command(), "analyzed"), (kubernetes_command(), "unchanged")):
        result = cli(*words, "--json")
        assert (Path(program).name, result.code, result.json["status"]) == ("sl-tracker", 0, status)
    assert ladder.runs("analysis")[0].data.metrics["sl/fit/optimum/flops"] == 1e21

    def as_cron_would():
        crontab = installed("crontab").replace("https://mlflow.example.com", ladder.uri)
        variables = dict(re.findall(r"(?m)^(\w+)=(.*)", crontab)) | {"MLFLOW_DISABLE_TELEMETRY": "true"}
        line = crontab.splitlines()[-1].split(maxsplit=5)[5]
        assert "%" not in line
        return subprocess.check_output(line, shell=True, env=variables | {"HOME": str(tmp_path)}, text=True)

    assert as_cron_would() == ""
    assert "Nothing changed" in (tmp_path / "refit.log").read_text()
    ladder.client.delete_experiment(ladder.runs()[0].info.experiment_id)
    assert re.match(r"refit exited with 1\n.*is deleted", as_cron_would(), re.DOTALL)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_units(tmp_path):
    units = [tmp_path / f"sl-tracker-refit.{kind}" for kind in ("service", "timer")]
    for unit in units:
        unit.write_text(installed(unit.name))
    result = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert (result.returncode, "sl-tracker-refit" in result.stderr) == (0, False), result.stderr


def test_the_file_maps_runs_that_never_used_the_callback(store, cli, quick):
    client, experiment = store.client, store.client.create_experiment("old")
    for params in SIZES:
        for tokens in BUDGETS:
            run = client.create_run(experiment).info.run_id
            client.log_param(run, "size", int(params))
            client.log_param(run, "seen", int(tokens))
            client.log_metric(run, "val", true_loss(params, tokens))
            client.set_terminated(run)
    Path("job.toml").write_text(
        f'experiment = ["old"]\ntracking_uri = "{store.uri}"\nlaw = "tied"\ndraws = 50\nmodel = "mine"\n'
        '[columns]\nparams = "size"\ntokens = "seen"\nloss = "wrong"\n'
    )
    flags = ("--config", "job.toml", "--column", "loss=val", "--law", "chinchilla", "--json")
    result = cli("refit", *flags).json
    assert (result["law"], result["points"], current(store, "mine")) == ("chinchilla", 20, result["run_id"])
    assert result["coefficients"]["alpha"] == pytest.approx(0.35, abs=0.02)
    assert cli("refit", *flags).json["status"] == "unchanged"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("experiment = ladder", "not valid TOML"),
        ("flops = 1e21", "name the points with --experiment"),
        ("experiment = 7", "text in quotes, not 7"),
        ('experiment = "x"\nevery = 30', "text in quotes, not 30"),
        ('experiment = "x"\nevery = "30"', "with its unit"),
        ('experiment = "x"\nevery = "0m"', "from 1s"),
        ('experiment = "x"\nflop = 1', "there is no setting 'flop'"),
        ('experiment = "x"\nflops = -1', "flops"),
        ('experiment = "x"\nlaw = "best"', "best"),
        ('experiment = "x"\ncount = []', "count must be text"),
        ('experiment = "x"\ndraws = 1.5', "draws must be a whole number"),
        ('experiment = "x"\ncolumns = "loss"', "columns must map"),
        ('experiment = "x"\nmodel = "it\'s"', "model must be"),
        ('experiment = "x"\nui_url = "https://me:secret@host"', "no credentials"),
        ('experiment = "x"\nout = "here"', "--out"),
        ('experiment = "x"\n[plan]\ngpuz = 8', "plan has no 'gpuz'"),
    ],
)
def test_a_wrong_setting_is_named_before_any_work(cli, text, message):
    Path("job.toml").write_text(text)
    result = cli("refit", "--config", "job.toml")
    assert (result.code, message in result.err) == (1, True), result.err


def test_the_loop_outlives_errors_acts_on_change_and_stops_when_told(store, cli, quick, monkeypatch):
    events = [
        lambda: log_ladder(store, SIZES[:4]),
        lambda: None,
        lambda: Trunk(store, SIZES[4]).branch().end(),
        lambda: os.kill(os.getpid(), signal.SIGTERM),
    ]
    seen = []

    def sleep(seconds):
        seen.append((seconds, len(analysis_ids(store))))
        events.pop(0)()

    monkeypatch.setattr(command, "sleep", sleep)
    handler = signal.getsignal(signal.SIGTERM)
    result = cli(
        "refit", "--experiment", "ladder", "--tracking-uri", store.uri, "--draws", 50, "--every", "30m"
    )
    signal.signal(signal.SIGTERM, handler)
    assert (result.code, seen) == (0, [(1800, 0), (1800, 1), (1800, 1), (1800, 2)])
    assert "trying again in 30m" in result.err
