"""A fixture that writes a small sweep."""

import pytest
import yaml
from making import SMALL


@pytest.fixture
def write(tmp_path, shards):
    def write(**sweep):
        small = {key: yaml.safe_load(value) for key, value in (pair.split("=") for pair in SMALL)}
        small = {
            key: value for key, value in small.items() if key not in sweep.get("grid", {}) | sweep.get("sample", {})
        }
        settings = small | {"data.path": str(shards), "storage": str(tmp_path / "runs")} | sweep.pop("set", {})
        (tmp_path / "mine.yaml").write_text(
            yaml.safe_dump({"recipe": "quickstart", "set": settings} | sweep, sort_keys=False)
        )
        return str(tmp_path / "mine.yaml")

    return write
