"""Public data sets by name, from torchvision's addresses and checked against its checksums."""

import http.client
import socket
from pathlib import Path

from data_prep.errors import DataError
from data_prep.files import cache_home

NAMES = {"cifar10": "CIFAR10", "cifar100": "CIFAR100", "mnist": "MNIST", "fashion-mnist": "FashionMNIST"}
TIMEOUT_SECONDS = 20


def fetch(name: str, scratch: Path | None = None) -> Path:
    """Download the original files and return their folder. torchvision's data set classes would unpickle them.

    With `scratch`, files that are not in the cache go there, and the cache is left as it is.
    """
    from torchvision import datasets

    known = getattr(datasets, NAMES[name])
    cached = cache_home() / "downloads" / name
    if hasattr(known, "mirrors"):
        files = [(file, md5, [mirror + file for mirror in known.mirrors]) for file, md5 in known.resources]
    else:
        files = [(known.filename, known.tgz_md5, [known.url])]
    is_cached = all((cached / file).is_file() for file, _, _ in files)
    folder = cached if scratch is None or is_cached else scratch / name
    for file, md5, urls in files:
        if reason := _download(urls, folder / file, md5):
            wanted = "".join(f"\n  {addresses[-1]}" for _, _, addresses in files)
            raise DataError(
                f"cannot download {name} ({reason}). Fetch{wanted}\n"
                f"on another machine and place it in {cached}, or give the path of your own copy."
            )
    return folder


def _download(urls: list[str], file: Path, md5: str) -> str | None:
    """Try each address in turn, and return the reason if all fail. A good file that is already there is kept."""
    from torchvision.datasets.utils import download_url

    reason = None
    usual_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT_SECONDS)
    try:
        for url in urls:
            try:
                return download_url(url, file.parent, file.name, md5)
            except (OSError, RuntimeError, http.client.HTTPException) as error:
                reason = str(error)
    finally:
        socket.setdefaulttimeout(usual_timeout)
    return reason
