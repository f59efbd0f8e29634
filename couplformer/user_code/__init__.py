"""A researcher's own loss, augmentation, model, attention or optimiser. docs/guides/own-method.md gives the contracts.

A recipe names one as `package.module:Name`, or as `{class: package.module:Name, argument: value, ...}`.
`sources.py` reads the files behind such names, and `importing.py` runs them, from those copies and not from the disk.
"""

import contextlib
import functools
import inspect
import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from couplformer.errors import CouplformerError, nearest
from couplformer.user_code import importing
from couplformer.user_code.importing import using
from couplformer.user_code.sources import Code, digests, fingerprint, read_modules

__all__ = ["Code", "digests", "fingerprint", "using"]

Reference = str | Mapping[str, Any]
NAME = re.compile(r"\w+(\.\w+)*:\w+")


def name_of(value: Any) -> str | None:
    """Return the `package.module:Name` that a recipe's value refers to, or None if it is no such reference."""
    name = value.get("class") if isinstance(value, Mapping) else value
    return name if isinstance(name, str) and NAME.fullmatch(name) else None


def collect(values: Iterable[Any]) -> Code:
    """Read the user's modules that these values name, and those that they import. Code in use wins over the disk."""
    code: Code = {}
    for name in filter(None, map(name_of, values)):
        module = name.partition(":")[0]
        code |= read_modules(module, importing.holder_of(module))
    return dict(sorted(code.items()))


def resolve(reference: Reference) -> functools.partial[Any]:
    """Import the class or the function, and bind the reference's arguments to it."""
    name = str(name_of(reference))
    module_name, _, attribute = name.partition(":")
    with explaining(f"cannot import {name}"):
        module = importing.import_module(module_name)
    if not hasattr(module, attribute):
        raise CouplformerError(f"cannot import {name}: the module has no {attribute}.{nearest(attribute, dir(module))}")
    if not callable(found := getattr(module, attribute)):
        raise CouplformerError(f"{name} is neither a class nor a function")
    arguments = {} if isinstance(reference, str) else {key: reference[key] for key in reference if key != "class"}
    return functools.partial(found, **arguments)


def build(reference: Reference, kind: type, *given: Any, **named: Any) -> Any:
    """Call the class or the function, which has to give an instance of `kind`."""
    make = resolve(reference)
    with explaining(f"{name_of(reference)} cannot be built"):
        made = make(*given, **named)
    if not isinstance(made, kind):
        raise CouplformerError(f"{name_of(reference)} must give a {kind.__name__}, not a {type(made).__name__}")
    return made


class Function:
    """A loss or an augmentation. A function gets the arguments in each call, and a class gets them once."""

    def __init__(self, reference: Reference) -> None:
        self.reference = reference
        self.name = name_of(reference)
        self.code = importing.holder_of(str(self.name).partition(":")[0]) or {}
        found = resolve(reference)
        self.call: Callable[..., Any] = build(reference, object) if inspect.isclass(found.func) else found

    def __reduce__(self) -> tuple[Any, ...]:
        """A loader process that is spawned, as on macOS, has to import the code anew."""
        return _function_in, (self.code, self.reference)


def _function_in(code: Code, reference: Reference) -> Function:
    with using(code):
        return Function(reference)


@contextlib.contextmanager
def explaining(what: str) -> Iterator[None]:
    """Report any failure in the block as the user's mistake, with the traceback from their own code onwards."""
    try:
        yield
    except CouplformerError as error:
        if not (frames := _users_frames(error)):
            raise
        raise CouplformerError(f"{what}: {error}{frames}") from None
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise CouplformerError(f"{what}: {cause}{_users_frames(error)}") from None


def _users_frames(error: BaseException) -> str:
    frames = list(traceback.walk_tb(error.__traceback__))
    for number, (frame, _) in enumerate(frames):
        if frame.f_globals.get("__name__", "").startswith(importing.PREFIX):
            theirs = [(each, line) for each, line in frames[number:] if not importing.is_plumbing(each)]
            lines = traceback.StackSummary.extract(iter(theirs)).format()
            return "\nTraceback (most recent call last):\n" + "".join(lines).rstrip()
    return _users_frames(error.__cause__) if error.__cause__ else ""
