"""Getting a researcher's own attention class to the workers, which may be on machines that lack it."""

import importlib.util
import sys
import sysconfig
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from couplformer.models.custom import names_code
from pipelines.runtime.import_path import search_last


@dataclass(frozen=True)
class UserCode:
    """The source of the class's top-level module or package. An installed one is expected on every node."""

    folder: str | None = None  # where it was found
    files: dict[str, bytes] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, attention: Any) -> "UserCode":
        """Read the source of the class that `model.attention` names, if it is the user's own."""
        if not names_code(attention):
            return cls()
        spec = importlib.util.find_spec(attention.replace(":", ".").split(".")[0])
        if spec is None or spec.name == "couplformer":
            return cls()
        top = Path(next(iter(spec.submodule_search_locations or [str(spec.origin)])))
        if any(top.is_relative_to(sysconfig.get_path(kind)) for kind in ("purelib", "platlib", "stdlib")):
            return cls()
        sources = top.rglob("*.py") if top.is_dir() else [top]
        return cls(str(top.parent), {str(file.relative_to(top.parent)): file.read_bytes() for file in sources})

    def install(self) -> None:
        """Make the class importable in this process."""
        if self.folder is None or self.folder in sys.path:
            return
        copy = tempfile.TemporaryDirectory(prefix="couplformer-code-")
        _COPIES.append(copy)
        for name, source in self.files.items():
            (Path(copy.name) / name).parent.mkdir(parents=True, exist_ok=True)
            (Path(copy.name) / name).write_bytes(source)
        search_last(copy.name, self.folder)  # the original folder, if this node has it, supplies neighbouring modules


_COPIES: list[tempfile.TemporaryDirectory[str]] = []  # kept until the process ends
