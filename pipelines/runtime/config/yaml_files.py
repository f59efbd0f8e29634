"""Finding, reading and writing the YAML of recipes, sweeps and workflows."""

import difflib
import re
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from pipelines.runtime.errors import UsageError

SHIPPED = Path(__file__).parents[2] / "recipes"
FORMER = "former"  # beside shipped files: those that have changed since version 0.2.0, as they were then
MAX_EXTENDS = 8
MAX_BYTES = 256 << 10
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with every alias written out


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, and reads `3e-4` as a number, as YAML 1.2 does.

    It also refuses what is past the limits while it reads, since a few aliases can stand for billions of values.
    """

    def __init__(self, text: str | bytes) -> None:
        super().__init__(text)
        self.depth = 0
        self.extents: dict[yaml.Node, tuple[int, int]] = {}  # each finished node's number of values, and its depth

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        is_alias = self.check_event(yaml.AliasEvent)
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.YAMLError(f"it is nested past the limit of {MAX_DEPTH} levels")
        node: Any = super().compose_node(parent, index)
        self.depth -= 1
        if is_alias and node not in self.extents:
            raise yaml.YAMLError(f"an alias stands inside what it names, on line {node.start_mark.line + 1}")
        if not is_alias:
            self._measure(node)
        return node

    def _measure(self, node: yaml.Node) -> None:
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in node.value for child in pair]
        values = 1 + sum(self.extents[child][0] for child in children)
        depth = 1 + max((self.extents[child][1] for child in children), default=0)
        if values > MAX_VALUES or depth > MAX_DEPTH:
            raise yaml.YAMLError(f"its aliases take it past the limit of {MAX_VALUES:,} values in {MAX_DEPTH} levels")
        self.extents[node] = values, depth

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        if repeated := next((key for key, count in keys.items() if count > 1), None):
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
    if len(text) > MAX_BYTES:
        raise UsageError(f"{where} is past the limit of {MAX_BYTES >> 10} KiB")
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        if isinstance(error, yaml.reader.ReaderError) and isinstance(text, bytes):
            raise UsageError(f"{where} has a wrong character at byte {error.position}; save it as UTF-8") from error
        raise UsageError(f"{where} is not valid YAML: {error}") from error


def read_yaml(name_or_path: str, shipped: Path, kind: str, is_former: bool = False) -> tuple[str, dict[str, Any]]:
    """Read a file's stem and content. A file of the user's wins over a shipped one of the same name.

    With `is_former`, a shipped file is read as version 0.2.0 had it.
    """
    known = sorted(file.stem for file in shipped.glob("*.yaml"))
    file = Path(name_or_path).expanduser()
    if not file.is_file():
        if name_or_path not in known:
            close = difflib.get_close_matches(name_or_path, known, n=1, cutoff=0.5)
            hint = f" Did you mean {close[0]}?" if close else ""
            raise UsageError(f"no {kind} {name_or_path!r}.{hint} Shipped: {', '.join(known)}")
        file = shipped / f"{name_or_path}.yaml"
    if is_former and file.resolve().parent == shipped.resolve() and (shipped / FORMER / file.name).is_file():
        file = shipped / FORMER / file.name
    with open(file, "rb") as stream:
        tree = parse_yaml(stream.read(MAX_BYTES + 1), file)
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
