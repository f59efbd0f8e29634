"""What a worker's journal and checkpoints hold while a write goes on."""

from servers import wait_until

from data_prep.files import Location
from pipelines.runtime.storage import journal, lease
from pipelines.runtime.storage.checkpoints import Checkpoints
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.training.reporter import RunReporter


def test_steps_and_requests_that_come_during_a_write_belong_to_the_next_checkpoint(tmp_path, monkeypatch):
    run = RunFolder(Location.of(tmp_path))

    def meanwhile(self, *arguments, save=Checkpoints.save):
        run.save_request.write(b"")
        wait_until(reporter.wants_save)
        save(self, *arguments)

    monkeypatch.setattr(Checkpoints, "save", meanwhile)
    with lease.hold(run.location):
        reporter = RunReporter(run, 0, 2)
        for step in (1, 2, 3):
            reporter.log(step, {})
        with reporter.polling():
            reporter.save(2, b"state")
            assert run.save_request.is_file()
    assert [entry["step"] for entry in journal.entries_after(run.location, 0)] == [1, 2, 3]
    journal.rewind(run.location, 2)
    assert [entry["step"] for entry in journal.entries_after(run.location, 0)] == [1, 2]
