"""The wheel, used outside the checkout, and the ranges of its dependencies."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from tiny import ROOT, logged, make_model

TINY = "--init base --device cpu --max_steps 4 --val_size 3 --max_new_tokens 2"


@pytest.fixture
def python(tmp_path, monkeypatch):
    """Runs Python with the wheel on its path, in a folder that has modules of the same names as ours."""
    with monkeypatch.context() as patch:
        patch.chdir(ROOT)
        (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall("site")
    for name in ("model", "data", "config", "util"):
        Path(f"{name}.py").write_text("mine = True")
    environment = os.environ | {"PYTHONPATH": "site"}
    return lambda *words: subprocess.run([sys.executable, *words], env=environment, capture_output=True, text=True)


def test_the_wheel_holds_every_module_in_one_folder(python):
    assert {path.name.partition("-")[0] for path in Path("site").iterdir()} == {"nanosft"}
    for path in [*ROOT.glob("*.py"), *ROOT.glob("*/__init__.py")]:
        assert Path("site/nanosft", str(path.relative_to(ROOT)).removeprefix(f"nanosft{os.sep}")).exists()


def test_the_wheel_trains_on_the_bundled_sample(python):
    make_model()
    done = python("-m", "nanosft", "finetune", "configs/small.py", *TINY.split())
    assert "nanosft sample --init runs/" in done.stdout + done.stderr, done.stderr
    assert len(logged(*Path("runs").iterdir())) == 4


def test_the_installed_functions_work_beside_a_users_modules(python):
    make_model()
    call = "nanosft.prepare('sample', init='base', output_dir='tokens')"
    done = python("-c", f"import util, nanosft; {call}; import model, data, config; assert util.mine and model.mine")
    assert done.returncode == 0 and Path("tokens/train.arrow").exists(), done.stderr


def test_a_library_for_one_kind_of_file_is_not_imported_until_one_is_met():
    script = "import sys, export, finetune, prepare_alpaca, sample, score; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)
    assert not {"chardet", "huggingface_hub", "matplotlib", "openpyxl", "transformers", "yaml"} & set(
        imported.stdout.split()
    )


def test_every_dependency_but_torch_has_a_floor_and_a_cap():
    lines = [line.partition("#")[0].strip() for line in (ROOT / "requirements.txt").read_text().splitlines()]
    assert [line for line in lines if line and not re.fullmatch(r"[\w-]+>=[\d.]+,<\d+", line)] == ["torch>=2.9"]
