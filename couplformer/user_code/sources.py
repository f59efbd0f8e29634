"""Which of the user's files a module imports. Their `import` statements say so, and nothing is run to find out."""

import ast
import hashlib
import importlib.util
import json
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from couplformer.errors import CouplformerError

Code = dict[str, str]  # the source of each file, by its path below the folder that it is imported from

OUR_PACKAGES = ("couplformer", "couplformer_settings", "data_prep", "pipelines", "__main__")
OUR_LIBRARIES = ("timm", "torch", "torchvision")  # an editable copy is still a library, and must be loaded only once
LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


def digests(code: Code) -> dict[str, str]:
    return {path: hashlib.sha256(source.encode()).hexdigest() for path, source in code.items()}


def fingerprint(code: Code) -> str:
    return hashlib.sha256(json.dumps(code, sort_keys=True).encode()).hexdigest()[:12]


def file_of(module: str, code: Code) -> str | None:
    stem = module.replace(".", "/")
    return next((path for path in (f"{stem}/__init__.py", f"{stem}.py") if path in code), None)


def read_modules(module: str, stored: Code | None = None) -> Code:
    """Read a module, its packages and all that they import, from `stored` or else from the disk.

    Installed libraries are left out. So is a package with compiled modules, which cannot run from its source alone.
    """
    code: Code = {}
    compiled = set()
    seen = set()
    waiting = [module]
    while waiting:
        name = waiting.pop()
        if not name or name in seen:
            continue
        seen.add(name)
        waiting.append(name.rpartition(".")[0])
        if stored is not None:
            if not (path := file_of(name, stored)):
                continue
            code[path] = stored[path]
        else:
            if not (spec := users_spec(name)) or not spec.origin:
                continue
            if not spec.origin.endswith(".py"):
                compiled.add(name.partition(".")[0])
                continue
            path = name.replace(".", "/") + (".py" if spec.submodule_search_locations is None else "/__init__.py")
            code[path] = _text_of(spec.origin)
        for imported in _imported_by(path, code[path]):
            waiting += _modules_beside(path, stored) if imported is None else [imported]
    return {path: source for path, source in code.items() if path.partition("/")[0] not in compiled}


def _modules_beside(path: str, stored: Code | None) -> list[str]:
    """List the modules of the file's own package, and none of those below or above it."""
    package = Path(path).parent
    paths = [Path(other) for other in stored or () if Path(other).parent == package]
    if stored is None and package.parts and (spec := users_spec(".".join(package.parts))):
        folders = map(Path, spec.submodule_search_locations or ())
        paths = [package / file.name for folder in folders for file in folder.glob("*.py")]
    return [".".join(other.with_suffix("").parts).removesuffix(".__init__") for other in paths]


def users_spec(module: str) -> ModuleSpec | None:
    """Find a module on the disk without importing its packages. A library's module counts as not found."""
    top, *below = module.split(".")
    if top in OUR_PACKAGES + OUR_LIBRARIES or top in sys.stdlib_module_names:
        return None
    spec = next(filter(None, (finder.find_spec(top, None) for finder in sys.meta_path)), None)
    if spec is None or LIBRARY_FOLDERS & set(Path(spec.origin or "").parts):
        return None
    for name in below:
        folders = [one for one in spec.submodule_search_locations or () if not LIBRARY_FOLDERS & set(Path(one).parts)]
        if (spec := _spec_in(folders, name)) is None:
            return None
    return spec


def _spec_in(folders: list[str], name: str) -> ModuleSpec | None:
    spec = PathFinder.find_spec(name, folders)
    if spec and not spec.origin:  # a folder without `__init__.py`, whose own list would look for it on `sys.path`
        spec.submodule_search_locations = [str(Path(folder, name)) for folder in folders]
    return spec


def _text_of(file: str) -> str:
    try:
        return importlib.util.decode_source(Path(file).read_bytes())
    except (OSError, SyntaxError, UnicodeError) as error:
        raise CouplformerError(f"cannot read {file}: {error}") from None


def _imported_by(path: str, source: str) -> Iterator[str | None]:
    """Name each module that the file may import, also inside a function. None stands for a name that it computes."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # importing the file will show the line
        return
    package = path.split("/")[:-1]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module") and node.args:
            name = node.args[0].value if isinstance(node.args[0], ast.Constant) else None
            yield name if isinstance(name, str) and not name.startswith(".") else None
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else []
            base = [*start, *filter(None, [node.module])]
            yield from (".".join([*base, alias.name]) for alias in node.names)
