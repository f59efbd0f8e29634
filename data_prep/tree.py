"""One walk over a folder. Links are followed, but never round a loop or into a folder that is read anyway."""

import bisect
import errno
import os
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from data_prep.errors import DataError
from data_prep.names import SPLIT_NAMES, is_clutter

MAX_DEPTH = 200
MOST_VISITS = 4  # under a folder's own name, and once for each split that links to it


@dataclass(eq=False)
class Node:
    """A folder, with its content in sorted order."""

    path: str
    real_path: str
    depth: int = 0
    is_shared: bool = False  # a split links to it, so it may also be in the tree under another name
    files: list[str] = field(default_factory=list)
    folders: list["Node"] = field(default_factory=list)


class Tree:
    """Every file under a folder, except clutter."""

    def __init__(self, path: str) -> None:
        self.root = Node(path, os.path.realpath(path))
        self.unfollowed_links: list[str] = []
        self.denied: list[PermissionError] = []
        self._visits = Counter[str]()
        self._links: deque[tuple[Node, str]] = deque()
        # Links wait until the real folders are known, so that a folder is read under its own name.
        self._enter(self.root)
        while self._links:
            self._follow(*self._links.popleft())

    def files(self) -> list[str]:
        return in_walking_order([file for node in _nodes(self.root) for file in node.files])

    def _enter(self, node: Node) -> None:
        if node.depth > MAX_DEPTH:
            raise DataError(f"{self.root.path} has folders nested more than {MAX_DEPTH} deep: {node.path[:200]}...")
        self._visits[node.real_path] += 1
        for entry in self._entries(node):
            if entry.is_dir(follow_symlinks=False):
                real_path = os.path.join(node.real_path, entry.name)
                if node.is_shared or not self._visits[real_path]:
                    node.folders.append(Node(entry.path, real_path, node.depth + 1, node.is_shared))
                    self._enter(node.folders[-1])
            elif entry.is_symlink() and os.path.isdir(entry.path):
                self._links.append((node, entry.path))
            else:
                node.files.append(entry.path)

    def _entries(self, node: Node) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(node.path) as found:
                return sorted((entry for entry in found if not is_clutter(entry.name)), key=attrgetter("name"))
        except PermissionError as error:
            self.denied.append(error)
            return []
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:
                raise DataError(f"a path is longer than the system allows: {node.path[:200]}...") from error
            raise

    def _follow(self, parent: Node, link: str) -> None:
        target = os.path.realpath(link)
        inside_target = os.path.join(target, "")
        leads_up = any(f"{node.real_path}/".startswith(inside_target) for node in (parent, self.root))
        is_shared = _fills_a_split(link, target)
        allowed_visits = MOST_VISITS if is_shared else 1
        if leads_up or self._visits[target] >= allowed_visits:
            self.unfollowed_links.append(link)
            return
        node = Node(link, target, parent.depth + 1, is_shared)
        bisect.insort(parent.folders, node, key=lambda folder: folder.path)
        self._enter(node)


def in_walking_order(paths: list[str]) -> list[str]:
    """Sort paths folder by folder. Shards and signatures depend on this order."""
    return sorted(paths, key=lambda path: path.replace("/", "\0"))


def _nodes(node: Node) -> Iterator[Node]:
    yield node
    for folder in node.folders:
        yield from _nodes(folder)


def _fills_a_split(link: str, target: str) -> bool:
    """Tell whether a link is a split (`val -> test`) or a class of one (`train/cat -> ../all/cat`)."""

    def is_split(path: str) -> bool:
        return os.path.basename(path).lower() in SPLIT_NAMES

    if is_split(link):
        return os.path.dirname(target) == os.path.realpath(os.path.dirname(link))
    return is_split(os.path.dirname(link)) and not is_split(target)
