"""Whole studies, with the real policy, real processes and a real store."""

import json
import re
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import psutil
import pytest

from tests.callbacks.launch import ROOT, environment
from tests.running.toy import notes, wait_for

SCRIPT = Path(__file__).with_name("study_script.py")
FLOPS = 1.5e13
FILE = re.search("```toml(.*?)```", (ROOT / "docs" / "running.md").read_text(), re.DOTALL)[1]


def read(name):
    return [json.loads(line) for line in notes(name)]


@pytest.fixture
def start_driver(store, tmp_path):
    drivers = []

    def start(flops=FLOPS):
        with Path(f"driver-{len(drivers)}.log").open("w") as log:
            driver = subprocess.Popen(
                [sys.executable, SCRIPT, str(flops)],
                env=environment(tmp_path),
                stdout=subprocess.PIPE,
                stderr=log,
                # A shell has the programs that it starts in the background ignore Ctrl-C.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        driver.log = Path(log.name)
        drivers.append(driver)
        return driver

    yield start
    Path("hold").unlink(missing_ok=True)
    for driver in drivers:
        driver.kill()


def result_of(driver):
    output = driver.communicate(timeout=900)[0]
    assert driver.returncode == 0, driver.log.read_text()
    return json.loads(output)


def wait_until_held(driver, count):
    wait_for(lambda: len(read("held.txt")) >= count or driver.poll() is not None)
    assert driver.poll() is None, driver.log.read_text()


def test_a_study_outlives_ctrl_c_a_kill_and_a_rival_and_then_grows(start_driver, store):
    Path("hold").touch()
    first = start_driver()
    wait_until_held(first, 1)
    first.send_signal(signal.SIGINT)
    assert first.wait(300) != 0 and "The study is paused" in first.log.read_text()
    held = read("held.txt")
    assert not [pid for _, pid in held if psutil.pid_exists(pid)]
    paused = {job for job, _, _ in read("starts.txt")} - {job for (job,) in read("ends.txt")}

    second = start_driver()
    wait_until_held(second, len(held) + 1)
    second.kill()
    assert second.communicate(timeout=60)[0] == b""

    rivals = [start_driver(), start_driver()]
    wait_for(lambda: all("Continuing" in each.log.read_text() or each.poll() for each in rivals))
    assert psutil.pid_exists(read("held.txt")[len(held)][1])
    Path("hold").unlink()
    study, same = map(result_of, rivals)

    assert study == same and 0.5 * FLOPS < study["spent"] <= FLOPS
    assert "diverged" in study["runs"] and "crashed" not in study["runs"]
    starts = read("starts.txt")
    again = Counter(job for job, _, _ in starts) - Counter({job for job, _, _ in starts})
    assert Counter(job for job, _ in held) <= again <= Counter(paused)
    assert max(Counter(run.data.tags["sl.id"] for run in store.runs("point")).values()) == 1
    assert [analyses for _, role, analyses in starts if role == "check"] == [1]
    assert study["check"]["analysis_id"] == store.runs("analysis")[0].info.run_id
    assert "report.html" in [file.path for file in store.client.list_artifacts(study["check"]["analysis_id"])]
    assert abs(study["check"]["error"]) < 0.01 and abs(study["error"]) < 0.03
    assert "forecast" in "".join(each.log.read_text() for each in rivals)

    assert result_of(start_driver()) == study
    assert read("starts.txt") == starts and len(store.runs("analysis")) == 2

    larger = result_of(start_driver(2.5 * FLOPS))
    new = {job for job, _, _ in read("starts.txt")[len(starts) :]}
    assert FLOPS < larger["spent"] <= 2.5 * FLOPS and new.isdisjoint(job for job, _, _ in starts)


def test_a_dry_run_lists_the_first_runs_and_writes_nothing(cli, tmp_path):
    Path("study.toml").write_text(FILE)

    text, record = cli("run", "study.toml", "--dry-run"), cli("run", "study.toml", "--dry-run", "--json")

    assert "Nothing was launched" in text.out and "1.2M" in text.out
    first = record.json["runs"][0]
    assert (first["size"], first["role"], record.json["spent_flops"]) == (128, "tune", 0)
    assert 0 < first["flops"] < 1e17 and first["id"] in text.out
    outline = record.json["outline"]
    assert outline[0] == first and outline[-1]["role"] == "check" and "check" in text.out
    assert sum(job["flops"] for job in outline) <= 1e17
    assert [path.name for path in tmp_path.iterdir()] == ["study.toml"]


def test_a_study_file_names_its_function_from_its_own_folder(cli, store, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("project").mkdir()
    Path("project/broken_training.py").write_text(
        "def train(job):\n    raise KeyError(f'no width {job.size!r}')"
    )
    text = FILE.replace('command = "python train.py --width {size}"', 'train = "broken_training.py:train"')
    Path("project/study.toml").write_text(text)

    result = cli(
        "run", "project/study.toml", "--tracking-uri", "sqlite:///store.db", "--experiment", "ladder"
    )

    assert result.code == 1 and re.search(r"KeyError: 'no width \d+'\n$", result.err)
    assert len(list(Path("project/sl-tracker-jobs").rglob("log-0.txt"))) <= 4
    assert [run.info.status for run in store.runs("journal")] == ["FAILED"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("flops = 1e17", "", "must set flops"),
        ("flops = 1e17", "flop = 1e17", "there is no setting 'flop'"),
        ("flops = 1e17", "flops = 1e9", "too small for a study"),
        ("flops = 1e17", "flops = ", "not valid TOML"),
        ("lr = 3e-3", "lr = 3e-3\ntrain = 'a:b'", "both train and command"),
        ("lr = 3e-3", "lr = 3e-3\nfolder = 3", "folder takes text"),
        ("lr = 3e-3", "lr = 3e-3\nslurm = 3", "slurm takes a mapping"),
        ('384 = "18M"', '384 = "18M"\ntarget_flops = 1e19', "target_flops stands below"),
        ("{size}", "{width}", "unknown placeholder"),
    ],
)
def test_a_wrong_study_file_gets_one_line(old, new, message, cli, tmp_path):
    Path("study.toml").write_text(FILE.replace(old, new))

    result = cli("run", "study.toml")

    assert (result.code, result.out, result.err.count("\n")) == (1, "", 1) and message in result.err
    assert [path.name for path in tmp_path.iterdir()] == ["study.toml"]
