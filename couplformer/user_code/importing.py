"""Importing the user's modules from a copy of their source.

Each version of the code is a package of its own, named after its fingerprint, and an `import` within it stays within
it. So one process can hold a model from before an edit beside one from after it, and neither reads the user's folder.
"""

import builtins
import contextlib
import importlib
import importlib.abc
import importlib.util
import logging
import sys
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from couplformer.user_code.sources import Code, file_of, fingerprint, users_spec

log = logging.getLogger(__name__)

PREFIX = "user_code_"

_IN_USE: ContextVar[tuple[Code, ...]] = ContextVar("user_code", default=())
_VERSIONS: dict[str, "_Version"] = {}


@contextlib.contextmanager
def using(code: Code) -> Iterator[None]:
    """Within the block, a name that `code` holds means that copy."""
    outer = _IN_USE.get()
    # A model's code is a part of its run's. They are imported as one, so that a loss and a model share their modules.
    nearest = next((other for other in outer if other.keys() & code.keys()), {})
    token = _IN_USE.set(outer if code.items() <= nearest.items() else (code, *outer))
    try:
        yield
    finally:
        _IN_USE.reset(token)


def holder_of(module: str) -> Code | None:
    return next((code for code in _IN_USE.get() if file_of(module, code)), None)


def import_module(module: str) -> ModuleType:
    """Import a module from the code in use, or if that lacks it, as Python would."""
    if (code := holder_of(module)) is None:
        return importlib.import_module(module)
    root = PREFIX + fingerprint(code)
    if root not in _VERSIONS:
        _VERSIONS[root] = _Version(root, code)
        sys.meta_path.insert(0, _VERSIONS[root])
    return importlib.import_module(f"{root}.{module}")


def is_plumbing(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith((__name__, "importlib", "_frozen_importlib"))


class _Version(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, root: str, code: Code) -> None:
        self.root = root
        self.code = code
        self.tops = {path.partition("/")[0].removesuffix(".py") for path in code}
        self.importlib = ModuleType("importlib")  # what the code gets for `import importlib`
        vars(self.importlib).update(import_module=self._import_module, __getattr__=partial(getattr, importlib))

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        root, _, module = name.partition(".")
        if root != self.root:
            return None
        if file := file_of(module, self.code):
            spec = ModuleSpec(name, self, origin=self._origin(module, file), is_package=file.endswith("/__init__.py"))
            spec.has_location = True
            return spec
        is_folder = not module or any(file.startswith(module.replace(".", "/") + "/") for file in self.code)
        return ModuleSpec(name, self, is_package=True) if is_folder else None

    def _origin(self, module: str, file: str) -> str:
        """Give the real path while that file is unchanged, for debuggers and for data that lies beside it."""
        spec = users_spec(module)
        with contextlib.suppress(OSError, UnicodeError):
            if spec and spec.origin and Path(spec.origin).read_text("utf-8") == self.code[file]:
                return spec.origin
        return f"{self.root}/{file}"

    def get_source(self, name: str) -> str:
        """Tracebacks and `inspect` ask for this."""
        return self.code.get(file_of(name.partition(".")[2], self.code) or "", "")

    def exec_module(self, module: ModuleType) -> None:
        namespace = vars(module)
        namespace["__builtins__"] = vars(builtins) | {"__import__": self._import}
        source = self.get_source(module.__name__)
        exec(compile(source, namespace.get("__file__", self.root), "exec", dont_inherit=True), namespace)

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(self._full_name(name), globals, locals, fromlist)
        if module is importlib:
            return self.importlib
        return sys.modules[f"{self.root}.{top}"] if top in self.tops and not fromlist else module

    def _import_module(self, name: str, package: str | None = None) -> ModuleType:
        return importlib.import_module(self._full_name(importlib.util.resolve_name(name, package)))

    def _full_name(self, module: str) -> str:
        top = module.partition(".")[0]
        if top in self.tops:
            return f"{self.root}.{module}"
        if top not in sys.modules and (spec := users_spec(top)):
            log.warning("%s is imported from the disk, so no run or model keeps a copy of it", spec.origin or top)
        return module
