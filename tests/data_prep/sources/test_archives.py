"""Archives that are unsafe or damaged."""

import gzip
import tarfile
import zipfile

import pytest
from layouts import write
from making import encoded, picture
from source_files import tar_bytes

from data_prep.errors import DataError
from data_prep.preparation import prepare


@pytest.mark.parametrize("kind", ["zip", "tar"])
@pytest.mark.parametrize(
    "name", ["../../../../escaped.png", "a\\..\\..\\..\\..\\..\\escaped.png", "{root}/escaped.png"]
)
def test_an_archive_member_never_lands_outside_its_folder(tmp_path, kind, name):
    archive, name = tmp_path / f"set.{kind}", name.format(root=tmp_path)
    archive.write_bytes(tar_bytes({name: b"x"}))
    if kind == "zip":
        with zipfile.ZipFile(archive, "w") as opened:
            opened.writestr(name, b"x")
    with pytest.raises(DataError, match="points outside its folder"):
        prepare(archive, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [archive]


def test_links_bombs_and_cut_archives_are_refused(tmp_path):
    link, bomb = tarfile.TarInfo("red"), tarfile.TarInfo("red/huge.png")
    link.type, link.linkname, bomb.size = tarfile.SYMTYPE, str(tmp_path), 1 << 32
    whole = tar_bytes({f"red/{number}.png": encoded(picture(seed=number)) for number in range(9)}, "w:gz")
    cases = {"holds a link": link.tobuf(), "expands to more than": bomb.tobuf()}
    archives = {message: gzip.compress(header + bytes(10240)) for message, header in cases.items()}
    for message, content in (archives | {"damaged or truncated": whole[:-2000]}).items():
        with pytest.raises(DataError, match=message):
            prepare(write(tmp_path, {"set.tgz": content}) / "set.tgz", tmp_path / "out")
