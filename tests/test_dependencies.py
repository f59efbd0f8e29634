"""pyproject.toml declares what the source imports, and allows the versions that are tested."""

import ast
import importlib.metadata
import sys
import tomllib

from making import ROOT
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PACKAGES = ("couplformer", "couplformer_settings", "data_prep", "pipelines")
COMES_WITH_TORCH = {"triton"}
OPTIONAL_PEERS = {"openvino", "nncf"}  # declaring either would install openvino-telemetry


def requirements(lines):
    return {canonicalize_name(one.name): one for one in map(Requirement, lines)}


DECLARED = requirements(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])


def imported_modules():
    for file in (file for package in PACKAGES for file in (ROOT / package).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_every_imported_library_is_declared():
    providers = importlib.metadata.packages_distributions()
    libraries = set(imported_modules()) - {*sys.stdlib_module_names, *PACKAGES, *COMES_WITH_TORCH, *OPTIONAL_PEERS}
    missing = [name for name in libraries if not DECLARED.keys() & map(canonicalize_name, providers.get(name, []))]
    assert missing == [] and not OPTIONAL_PEERS & DECLARED.keys()


def test_every_dependency_has_a_tested_version_within_its_bounds():
    tested = requirements(line for line in (ROOT / "constraints.txt").read_text().splitlines() if line[0] != "#")
    assert DECLARED.keys() <= tested.keys()
    for name, declared in DECLARED.items():
        [pin] = tested[name].specifier
        assert pin.version in declared.specifier, name
