"""Benchmark arms that run side by side must not disturb each other's timing."""

import json
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch

from benchmarks import generation, harness, jobs, models, training, turns

ARM = """
import json, sys, time
from benchmarks import turns
turns.join()
print(flush=True)
input()
warm = time.time()
if sys.argv[1] == "dies":
    sys.exit(1)
time.sleep(float(sys.argv[1]))
warm = [warm, time.time()]
turns.take()
timed = time.time()
time.sleep(0.2)
print(json.dumps([warm, [timed, time.time()]]))
"""


@turns.shared()
def test_arms_warm_up_together_and_are_timed_alone():
    how = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": Path(__file__).parents[1]}
    arms = [subprocess.Popen([sys.executable, "-c", ARM, x], **how) for x in ("0", "dies", "0.5", "0")]
    assert [arm.stdout.readline() for arm in arms] == ["\n"] * 4  # all are warming up at once
    for arm in arms:
        print(file=arm.stdin, flush=True)
    warm, timed = zip(*(json.loads(out) for arm in arms if (out := arm.communicate(timeout=60)[0])), strict=True)
    moments = [max(end for _, end in warm), *(moment for span in sorted(timed) for moment in span)]
    assert len(timed) == 3 and moments == sorted(moments)


def test_both_kinds_of_process_join():
    joined = "from benchmarks import turns; assert turns._lock is not None"
    program = f"""
from benchmarks import jobs, models, turns
with turns.shared():
    models.in_own_process(exec, {joined!r}, {{}})
    jobs.in_new_python({joined!r})
"""
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[1], check=True)


class Taken(Exception):
    pass


@pytest.mark.parametrize(("kind", "warm_up"), [("training", 5), ("generation", 1), ("jobs", jobs.WARM_UP)])
def test_an_arm_takes_its_turn_just_after_its_warm_up(kind, warm_up, monkeypatch):
    steps, model, watch = [], torch.nn.Linear(1, 1), jobs.Watch()
    model(torch.ones(1)).backward()
    model.config = mock.Mock()
    monkeypatch.setattr("benchmarks.arms.build", lambda *_: model)
    monkeypatch.setattr(training, "batch_for", lambda *_: (None, 1))
    monkeypatch.setattr(training, "stepper", lambda *_: steps.append)
    monkeypatch.setattr(generation, "caller", lambda *_: lambda: steps.append(None))
    monkeypatch.setattr(turns, "take", mock.Mock(side_effect=Taken))

    def train(*_):
        watch.on_train_begin()
        for _ in range(10):
            steps.append(None)
            watch.on_log(None, None, None)

    with pytest.raises(Taken):
        {"training": training.measure, "generation": generation.measure, "jobs": train}[kind]({}, "ours")
    assert len(steps) == warm_up


@pytest.fixture
def command(monkeypatch, tmp_path):
    """Runs the command on two workloads of three arms, with the given measurement. Returns what it saved."""

    def run(measure, *arguments):
        saved = {}
        monkeypatch.setitem(models.KINDS, "jobs", (measure, ("a", "b", "c"), {"one": 1, "two": 2}))
        monkeypatch.setattr(harness, "require_gpu", lambda: None)
        monkeypatch.setattr(models, "in_own_process", lambda _, path, name, by_arm, found: saved.update({name: by_arm}))
        monkeypatch.setattr(sys, "argv", ["models", *arguments])
        models.main()
        return saved

    return run


@pytest.mark.parametrize("together", [1, 2, 6])
def test_each_figure_is_saved_under_its_own_arm(together, command):
    all_started = threading.Barrier(together, timeout=60)

    def measure(workload, arm):
        all_started.wait()
        return {"ms": f"{arm}{workload}"}

    saved = command(measure, "jobs", "--side-by-side", str(together))
    assert saved == {name: {arm: {"ms": f"{arm}{n}"} for arm in "abc"} for name, n in (("one", 1), ("two", 2))}
    assert [list(by_arm) for by_arm in saved.values()] == [list("abc")] * 2


@pytest.mark.parametrize(
    ("kind", "count", "message"), [("longest", "2", "longest needs the GPU to itself"), ("jobs", "0", "at least 1")]
)
def test_what_cannot_run_side_by_side_is_refused(kind, count, message, command, capsys):
    with pytest.raises(SystemExit):
        command(None, kind, "--side-by-side", count)
    assert message in capsys.readouterr().err


def test_a_peer_that_is_not_installed_is_left_out_unless_it_is_asked_for(command, monkeypatch):
    monkeypatch.setattr(models, "OPTIONAL", ("b", "c"))
    monkeypatch.setattr(models, "importlib", mock.Mock(**{"util.find_spec": lambda name: name == "c"}))
    assert list(command(lambda *_: {}, "jobs")["one"]) == ["a", "c"]
    assert list(command(lambda *_: {}, "jobs", "--arms", "b")["one"]) == ["b"]
