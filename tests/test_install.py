"""The wheel, used outside the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder
from tiny import COMMON, ROOT, logged, make_model


def test_the_wheel_trains_on_the_bundled_sample(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.chdir(ROOT)
        (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall("site")
    assert {path.name.partition("-")[0] for path in Path("site").iterdir()} == {"nanosft"}
    make_model()
    words = [sys.executable, "-m", "nanosft", "finetune", "configs/small.py", *COMMON, "--dataset", "sample"]
    done = subprocess.run(words, env=os.environ | {"PYTHONPATH": "site"}, capture_output=True, text=True)
    assert "nanosft sample --init runs/" in done.stdout, done.stderr
    assert len(logged(*Path("runs").iterdir())) == 4
