"""The folders of the package are layers, and imports point one way."""

import ast
import pkgutil

import pytest
from programs import ROOT

import mxshard as mx

# A folder may import those of earlier rows.
LAYERS = [
    ["formats"],
    ["kernels"],
    ["runtime"],
    ["tensors"],
    ["sharded"],
    ["policy", "storage"],
    ["weights"],
    ["compute", "optim"],
    ["core"],
    ["fsdp", "zero", "plain"],
    ["sources"],
    ["exporting"],
    ["loading"],
    ["integrations"],
    ["cli"],
]
LEVELS = {folder: level for level, row in enumerate(LAYERS) for folder in row}


def folders_imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("mxshard."))


@pytest.mark.parametrize("folder", LEVELS)
def test_a_folder_imports_only_earlier_layers(folder):
    paths = list((ROOT / "mxshard" / folder).rglob("*.py"))
    assert paths
    for path in paths:
        for imported in set(folders_imported_by(path)) - {folder}:
            assert LEVELS[imported] < LEVELS[folder], f"{path} imports {imported}"


def test_every_folder_is_a_layer_and_few_modules_are_loose():
    entries = {path.name for path in (ROOT / "mxshard").iterdir()} - {"__pycache__", "py.typed"}
    assert entries - LEVELS.keys() == {"__init__.py", "__main__.py", "cast_checkpoint.py", "estimate.py"}


def test_no_public_name_is_also_a_module():
    assert not {module.name for module in pkgutil.iter_modules(mx.__path__)} & set(mx.__all__)
