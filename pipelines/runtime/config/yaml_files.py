"""Finding, reading and writing the YAML of recipes, sweeps and workflows."""

import re
from pathlib import Path
from typing import Any

import yaml

from couplformer.errors import nearest
from pipelines.runtime.errors import UsageError

SHIPPED = Path(__file__).parents[2] / "recipes"
MAX_EXTENDS = 8


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, and reads `3e-4` as a number, as YAML 1.2 does."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        if repeated := next((key for key in keys if keys.count(key) > 1), None):
            raise yaml.YAMLError(f"{repeated} is given twice")
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes the text that `_Loader` would read as a number."""


for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"^[-+]?[\d.]+[eE][-+]?\d+$"), list("-+0123456789.")
    )


def as_yaml(tree: dict[str, Any]) -> bytes:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True).encode()


def parse_yaml(text: str | bytes, where: object) -> Any:
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{where} is not valid YAML: {error}") from error


def read_yaml(name_or_path: str, shipped: Path, kind: str) -> tuple[str, dict[str, Any]]:
    """Read a file's stem and content. A file of the user's wins over a shipped one of the same name."""
    known = sorted(file.stem for file in shipped.glob("*.yaml"))
    file = Path(name_or_path).expanduser()
    if not file.is_file():
        if name_or_path not in known:
            raise UsageError(f"no {kind} {name_or_path!r}.{nearest(name_or_path, known)} Shipped: {', '.join(known)}")
        file = shipped / f"{name_or_path}.yaml"
    tree = parse_yaml(file.read_bytes(), file)
    if not isinstance(tree, dict):
        raise UsageError(f"{file} must hold keys and values")
    return file.stem, tree


def beside(folder: Path, name_or_path: str) -> str:
    """Look for a file in `folder`, that of the file which names it. Otherwise return the name as it is."""
    return str(folder / name_or_path) if (folder / name_or_path).is_file() else name_or_path


def mapping(value: Any, key: str) -> dict[Any, Any]:
    if value is not None and not isinstance(value, dict):
        raise UsageError(f"{key} must hold keys and values, not {value!r}")
    return value or {}
