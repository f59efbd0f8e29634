from pipelines.runtime.locations import input_text, output_location, storage_location


def test_relative_paths_start_from_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert storage_location(None).path == tmp_path / "runs"
    assert output_location("s3://bucket/a").uri == "s3://bucket/a"
    assert input_text("missing") == "missing"


def test_in_rays_copy_of_a_job_outputs_go_home_and_are_found_there(tmp_path, monkeypatch):
    copy = tmp_path / "session/runtime_resources/working_dir_files/_ray_pkg_1"
    kept = tmp_path / "home/couplformer"
    for folder in (copy / "uploaded", kept / "uploaded", kept / "earlier"):
        folder.mkdir(parents=True)
    monkeypatch.chdir(copy)
    monkeypatch.setenv("HOME", str(kept.parent))
    assert storage_location(None).path == kept / "runs"
    assert output_location("~/mine").path == kept.parent / "mine"
    assert [input_text(text) for text in ("uploaded", "earlier", "missing")] == [
        "uploaded",
        str(kept / "earlier"),
        "missing",
    ]
