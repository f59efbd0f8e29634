"""Every command replaces only what it wrote itself, unless told to."""

import signal
import threading

import pytest
from making import files_in

from data_prep import files
from data_prep.files import Location
from pipelines.evaluate import REVIEW_FILES

MINE = b"image,label\nmine.png,cat\n"
BENCHMARK = "benchmark couplformer_micro --modes eager --sizes 8 --repeats 1 --no-memory --no-mlflow"
# Each command, and a file that it writes.
WRITERS = [
    ("evaluate {run} --data {shards} --review notes", "notes/classes.csv"),
    ("evaluate {run} --data {shards} --review notes", "notes/mistakes.csv"),
    ("predict {run} {image} --out notes/labels.csv", "notes/labels.csv"),
    ("predict {run} {image} --embeddings notes/found.parquet", "notes/found.parquet"),
    ("predict {run} {image} --explain --draw notes", "notes/0.png.heat.png"),
    ("analyze {run} --data {shards} --out notes --no-mlflow", "notes/maps.png"),
    (BENCHMARK + " --out notes", "notes/benchmark.md"),
    ("export {run} --out notes/model.onnx", "notes/model.onnx"),
    ("runs --storage {storage} --out notes/runs.csv", "notes/runs.csv"),
]


@pytest.fixture
def command(cli, finished_run, shards, photos):
    places = {"run": finished_run, "storage": finished_run.parent, "shards": shards, "image": photos / "test/red/0.png"}
    return lambda line: cli(*(word.format(**places) for word in line.split()))


def put(file, content=MINE):
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(content)
    return file


@pytest.mark.parametrize(("line", "name"), WRITERS)
def test_a_users_file_is_kept_and_nothing_is_written_beside_it(command, tmp_path, line, name):
    file = put(tmp_path / name)
    status, _, error = command(line)
    assert status == 2 and f"{file} exists" in error and "--overwrite" in error
    assert files_in(tmp_path / "notes") == {file.name: MINE}


def test_a_commands_own_files_are_replaced_until_they_are_edited(command, tmp_path):
    line = "evaluate {run} --data {shards} --review notes"
    put(tmp_path / "notes/plan.txt")
    assert command(line)[0] == 0
    first = files_in(tmp_path / "notes")
    assert first.keys() <= {"plan.txt", *REVIEW_FILES}
    assert command(line + " --split train")[0] == 0
    assert (tmp_path / "notes/classes.csv").read_bytes() != first["classes.csv"]

    edited = put(tmp_path / "notes/classes.csv", first["classes.csv"] + b"checked by me\n")
    assert command(line)[0] == 2 and edited.read_bytes().endswith(b"checked by me\n")
    assert command(line + " --overwrite")[0] == 0 and files_in(tmp_path / "notes") == first
    assert command(line)[0] == 0


def test_an_empty_file_has_nothing_to_lose(command, tmp_path):
    file = put(tmp_path / "notes/labels.csv", b"")
    assert command("predict {run} {image} --out notes/labels.csv")[0] == 0 and b"0.png" in file.read_bytes()


def test_without_a_cache_a_file_is_written_and_then_kept(command, tmp_path, monkeypatch):
    monkeypatch.setenv("COUPLFORMER_CACHE", str(put(tmp_path / "a-file") / "cache"))
    assert [command("runs --storage {storage} --out runs.csv")[0] for _ in range(2)] == [0, 2]


def test_a_folder_under_a_file_is_refused_before_the_work(command, tmp_path):
    put(tmp_path / "notes")
    status, _, error = command(BENCHMARK + " --out notes/speed")
    assert status == 2 and "notes is a file" in error


def test_a_run_does_not_replace_a_recipe_that_a_user_keeps_in_its_folder(cli, shards, tmp_path):
    mine = f"# my notes\nextends: quickstart\ndata: {{path: {shards}}}\n".encode()
    file = put(tmp_path / "study/recipe.yaml", mine)
    status, _, error = cli("train", file, "storage=.", "name=study")
    assert status == 2 and "files that are not a run" in error and file.read_bytes() == mine


@pytest.mark.slow
def test_the_rule_holds_on_s3(command, bucket):
    line = "runs --storage {storage} --out " + f"{bucket}/runs.csv"
    assert [command(line)[0] for _ in range(2)] == [0, 0]
    (file := Location.of(bucket) / "runs.csv").write(MINE)
    assert command(line)[0] == 2 and file.read() == MINE


@pytest.mark.slow
def test_an_interrupt_during_a_write_to_s3_leaves_no_empty_file(bucket, monkeypatch):
    connect = files._s3
    interrupted = threading.Event()

    class Store:
        def __init__(self, *given):
            self.real = connect(*given)

        def open_output_stream(self, *given, **options):
            stream = self.real.open_output_stream(*given, **options)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            assert interrupted.wait(30)
            return stream

    def interrupt(*_):
        interrupted.set()
        raise KeyboardInterrupt

    (file := Location.of(bucket) / "run.json").write(b"old")
    before = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(files, "_s3", Store)
            file.write(b"new")
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert file.read() == b"new"
