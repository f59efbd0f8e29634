"""A recipe, sweep or workflow past a limit ends with status 2 and its cause."""

import pytest

from pipelines.runtime.config.yaml_files import parse_yaml

DOUBLING = "a0: &a0 [1, 1]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}, *a{n - 1}]\n" for n in range(1, 30))
MERGING = "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 40))
CHAIN = "a0: &a0 []\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 2000))
FILES = {
    "doubling": (DOUBLING.encode(), "100,000 values"),
    "merging": (MERGING.encode(), "100,000 values"),
    "chain": (CHAIN.encode(), "32 levels"),
    "itself": (b"model: &m {x: *m}", "alias stands inside what it names"),
    "nested": (b"a: " + b"[" * 2000 + b"]" * 2000, "32 levels"),
    "long": (b"#" * 300_000, "256 KiB"),
    "windows": ("extends: quickstart  # na\u00efve".encode("cp1252"), "save it as UTF-8"),
}


@pytest.mark.parametrize("command", ["train", "sweep", "workflow"])
@pytest.mark.parametrize("name", FILES)
def test_a_file_past_a_limit_is_refused(cli, tmp_path, command, name):
    content, cause = FILES[name]
    (tmp_path / "file.yaml").write_bytes(content)
    status, _, error = cli(command, "file.yaml")
    assert status == 2 and cause in error


def test_ordinary_aliases_still_work():
    assert parse_yaml("a: &a {x: [1]}\nb: {<<: *a, y: 2}", "") == {"a": {"x": [1]}, "b": {"x": [1], "y": 2}}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("train model.dim=1000000", "limit of 65,536"),
        ("train model.dim=65536", "the limit is 4,000,000,000"),
        ("train model.depths=1000000", "512 blocks"),
        ("train model.name=vit_tiny_patch16_224 model.depth=1000000", "512 blocks"),
        ("train data.image_size=1000000", "8192"),
        ("train data.loader_workers=1000000", "256"),
        ("train " + "a." * 2000 + "b=1", "32 levels"),
        ("train name=my\u00a0run", "U+00A0 (no-break space)"),
        ("train train.lr\u00a0=1", "U+00A0 (no-break space)"),
        ("sweep merges-small name=my\u00a0run", "U+00A0 (no-break space)"),
        ("workflow quickstart name=my\u00a0run", "U+00A0 (no-break space)"),
        ('sweep merges-small sample.train.lr={"uniform":[0.1,1]} samples=1e20', "10,000 trials"),
    ],
    ids=lambda text: text[:40],
)
def test_a_value_past_a_limit_is_refused(cli, words, cause):
    status, _, error = cli(*words.split(" "))
    assert status == 2 and cause in error
