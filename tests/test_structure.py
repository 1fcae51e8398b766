"""The shape of the source: imports go one way, and the trainer stays small."""

import ast

import pytest
from tiny import ROOT

COMMANDS = {"finetune", "prepare_alpaca", "sample", "score", "export"}
STAGES = ["pretrained", "corpus", "inference", "training"]  # each may import those before it
PLUGINS = {"parallel", "fast"}  # only commands import these
CORE = {path.stem for path in ROOT.glob("*.py")} - COMMANDS
SOURCES = [*ROOT.glob("*.py"), *(path for name in (*STAGES, *PLUGINS) for path in (ROOT / name).rglob("*.py"))]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.split(".")[0]


@pytest.mark.parametrize("path", sorted(SOURCES), ids=lambda path: str(path.relative_to(ROOT)))
def test_imports_go_one_way(path):
    owner = path.relative_to(ROOT).parts[0].removesuffix(".py")
    allowed = set(CORE)
    if owner in STAGES:
        allowed |= set(STAGES[: STAGES.index(owner) + 1])
    elif owner not in CORE:
        allowed |= set(STAGES) | (PLUGINS if owner in COMMANDS else {owner})
    assert set(imports_of(path)) & {*CORE, *COMMANDS, *STAGES, *PLUGINS} <= allowed


def test_the_trainer_can_be_read_at_one_sitting():
    trainer = [ROOT / f"{name}.py" for name in ("finetune", "model", "data", "loss", "device")]
    assert sum(len(path.read_text().splitlines()) for path in trainer) <= 1250
    assert len(CORE | COMMANDS) <= 13
    assert set(imports_of(ROOT / "model.py")) & CORE == set()
