import argparse
import os
from typing import Literal

import pytest
from pydantic import PositiveInt

from pipelines import benchmark
from pipelines.cli import COMMANDS
from pipelines.runtime.console.options import REQUIRED, CommandOptions, flag, positional


class Options(CommandOptions):
    files: list[str] = positional([], "what to read", "FILE")
    out: str = flag(REQUIRED, "where to write")
    batch_size: PositiveInt = flag(8, "100% at a time")
    kind: Literal["a", "b"] | None = flag(None, "which")
    ends: tuple[float, float] | None = flag(None, "the range", ("LOW", "HIGH"))
    quick: bool = flag(False, "hurry")


def parsed(schema, *words):
    schema.add_to(parser := argparse.ArgumentParser())
    return schema.from_words(parser.parse_intermixed_args(words), parser)


def test_a_field_alone_makes_a_flag():
    assert parsed(Options, "--out", "2024") == Options(out="2024")
    not_utf8 = os.fsdecode(b"caf\xe9.png")
    options = parsed(Options, "x", "--out=o", "--batch-size=2", "--kind=b", "--ends", "-1", "2.5", "--quick", not_utf8)
    assert dict(options) == {
        "files": ["x", not_utf8],
        "out": "o",
        "batch_size": 2,
        "kind": "b",
        "ends": (-1, 2.5),
        "quick": True,
    }


def test_help_states_the_fields_default(capsys):
    with pytest.raises(SystemExit, match="0"):
        parsed(Options, "--help")
    assert "100% at a time (default: 8)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "required: --out"),
        (["--out=o", "--batch-size=0"], "--batch-size '0': should be greater than 0"),
        (["--out=o", "--kind=c"], "invalid choice: 'c'"),
        (["--out=o", "--ends", "1", "x"], "--ends 'x': should be a valid number"),
    ],
)
def test_a_wrong_flag_is_named(capsys, words, cause):
    with pytest.raises(SystemExit, match="2"):
        parsed(Options, *words)
    assert cause in capsys.readouterr().err


def test_the_benchmark_has_the_flags_of_the_librarys_own_command():
    options = parsed(benchmark.Options, "resnet18", "--sizes", "32", "8x16", "--modes", "train", "--repeats", "3")
    assert (options.models, options.modes, options.repeats) == (["resnet18"], ["train"], 3)
    assert (options.sizes, options.preset, options.no_memory) == ([(32, 32), (8, 16)], None, False)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(cli, capfd, command):
    with pytest.raises(SystemExit, match="0"):
        cli(command, "--help")
    assert "--json" in capfd.readouterr().out
