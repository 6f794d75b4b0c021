"""The released names, and rules for the whole package."""

import ast
import inspect
import pkgutil
from collections import Counter
from pathlib import Path

import pytest

import ctrdist
from ctrdist import api
from ctrdist.cli.commands import make_parser

SOURCES = sorted(Path(ctrdist.__file__).parent.rglob("*.py"))
NAMES = {"errors": "JobError RunError Stopped", "export.onnx": "onnx_inputs"}
ARGUMENTS = {
    "demo": "",
    "synth": "out rows seed",
    "init": "data output label positive overwrite",
    "recipes": "out",
    "prepare": "job overrides",
    "train": "job overrides",
    "evaluate": "run data group_by slices importance",
    "export": "run bundle dtype onnx overwrite",
    "predict": "bundle data out keep overwrite address",
    "plan": "job overrides nodes gpus_per_node gpu_memory host_memory",
    "submit": "job overrides address wait",
    "status": "name address",
    "follow": "name address",
    "stop": "name address",
    "tune": "job overrides",
    "report": "runs output overwrite",
}


@pytest.mark.parametrize("module", NAMES)
def test_released_names_import(module):
    for name in NAMES[module].split():
        assert callable(pkgutil.resolve_name(f"ctrdist.{module}:{name}"))


def test_released_functions_keep_their_arguments():
    for name, arguments in ARGUMENTS.items():
        found = list(inspect.signature(getattr(api, name)).parameters)
        assert found[: len(arguments.split())] == arguments.split()


def test_the_package_offers_its_public_names():
    assert all(getattr(ctrdist, name).__name__ == name for name in ctrdist.__all__)
    assert {"fit", "load"} < set(dir(ctrdist))


def test_no_two_classes_share_a_name():
    nodes = (node for path in SOURCES for node in ast.walk(ast.parse(path.read_text())))
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_each_argument_of_each_command_has_help():
    (commands,) = (action.choices for action in make_parser()._actions if action.choices)
    assert [(n, a.dest) for n, c in commands.items() for a in c._actions if not a.help] == []
