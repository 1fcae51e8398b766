"""Ways to end a run in this process at a chosen step, and to look at how it ended."""

import json
import signal
from pathlib import Path

import pytest
import torch
from tiny import logged, saved_weights, train

from training.log import Log


class Killed(BaseException):
    """As under SIGKILL, no handler saves anything."""


def after_update(step, action, patch):
    update = Log.update

    def update_and_act(self, *figures):
        update(self, *figures)
        if self.progress.step == step:
            action()

    patch.setattr(Log, "update", update_and_act)


def stop_at(step, flags, monkeypatch, out="run"):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
        after_update(step, lambda: signal.raise_signal(signal.SIGTERM), patch)
        train(flags, out)


def die(*_, **__):
    raise Killed


def kill_at(step, flags, monkeypatch, out="run"):
    with monkeypatch.context() as patch, pytest.raises(Killed):
        after_update(step, die, patch)
        train(flags, out)


def summary_of(run):
    return json.loads(Path(run, "summary.json").read_text())


def assert_same_updates(run, other):
    torch.testing.assert_close(saved_weights(run), saved_weights(other), rtol=0, atol=0)
    for name in ("loss", "lr", "tokens"):
        assert logged(run, name) == logged(other, name)
