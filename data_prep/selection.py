"""The part of a source that --include and --exclude leave."""

import fnmatch
import os
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from data_prep.errors import DataError


class Patterns(NamedTuple):
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    group: str | None = None  # a regular expression that finds each image's group in its path


WHOLE_SOURCE = Patterns()


class Selection:
    """A pattern matches a file if it matches its name, a folder around it, or some steps of its path in the source.

    `exclude` applies to every file. `include` applies only to the files that hold images, so that `*.jpg` does not
    take their labels away.
    """

    def __init__(self, include: Sequence[str] = (), exclude: Sequence[str] = ()) -> None:
        self.root = "/"  # the top of the source, which its reader sets
        self.left_out: set[str] = set()
        self._patterns = {
            "include": {pattern: _compiled(pattern) for pattern in include},
            "exclude": {pattern: _compiled(pattern) for pattern in exclude},
        }
        self._matched: set[tuple[str, str]] = set()

    def __bool__(self) -> bool:
        return any(self._patterns.values())

    def keeps(self, path: str | os.PathLike[str], holds_images: bool = True) -> bool:
        if not self:
            return True
        name = unicodedata.normalize("NFC", f"/{os.path.relpath(path, self.root)}/")
        is_included = not (holds_images and self._patterns["include"]) or self._matches("include", name)
        is_kept = not self._matches("exclude", name) and is_included
        if not is_kept:
            self.left_out.add(str(path))
        return is_kept

    def require_effect(self, source: str) -> None:
        """Refuse a pattern that has matched nothing, since it is probably misspelt."""
        for option, patterns in self._patterns.items():
            for pattern in (pattern for pattern in patterns if (option, pattern) not in self._matched):
                what = "image, shard or Parquet file" if option == "include" else "file"
                raise DataError(
                    f"the {option} pattern {pattern!r} matches no {what} of {source}. "
                    "A pattern is a name or a path inside the source, such as '*.png' or 'train/old'."
                )

    def _matches(self, option: str, name: str) -> bool:
        found = {(option, pattern) for pattern, compiled in self._patterns[option].items() if compiled.match(name)}
        self._matched |= found
        return bool(found)


EVERYTHING = Selection()


def _compiled(pattern: str) -> re.Pattern[str]:
    steps = [step for step in unicodedata.normalize("NFC", pattern).split("/") if step not in ("", ".")]
    inner = "/".join(steps).replace("**/", "*")
    return re.compile(fnmatch.translate(f"*/{inner}/*"), re.IGNORECASE)
