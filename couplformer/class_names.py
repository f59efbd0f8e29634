"""Words for ImageNet's classes, whose folders are named by ids such as `n01558993`."""

import functools
import re
from collections import Counter
from collections.abc import Sequence

from timm.data import ImageNetInfo

IMAGENET_ID = re.compile(r"n\d{8}")


def in_words(name: str) -> str:
    """Turn an ImageNet id into its word, and return any other name as it is. No two ids have the same word."""
    return _words().get(name, name) if IMAGENET_ID.fullmatch(name) else name


def places_in(classes: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """Find those of `names` that are among `classes`. An ImageNet id and its word name the same class."""
    exact = {name: place for place, name in enumerate(classes)}
    by_word = {in_words(name): place for name, place in exact.items()}
    return {name: exact.get(name, by_word[in_words(name)]) for name in names if in_words(name) in by_word}


@functools.cache
def _words() -> dict[str, str]:
    """A word that several classes share gets the id too. The usual 1,000 give way only to each other."""
    first_lemmas: dict[str, str] = {}
    words: dict[str, str] = {}
    for subset in ("imagenet-1k", "imagenet-21k-goog", "imagenet-22k-ms"):
        lemmas = ImageNetInfo(subset).label_descriptions(as_dict=True)
        first_lemmas |= {wnid: text.split(",")[0] for wnid, text in lemmas.items()}
        uses = Counter(word.casefold() for word in first_lemmas.values())
        for wnid, word in first_lemmas.items():
            words.setdefault(wnid, word if uses[word.casefold()] == 1 else f"{word} ({wnid})")
    return words
