import json
from pathlib import Path

import pytest

from nas.cost.budget import Budget
from nas.errors import UserError
from nas.export import destination
from nas.export.destination import write_export
from nas.run.records import CountedCost, ExportManifest, read_export_manifest
from nas.scoring.records import OperatingPoint
from nas.task import PAPER_TASKS

MANIFEST = ExportManifest(
    id="t000",
    simulated=True,
    tasks=PAPER_TASKS,
    resolution=32,
    operating=OperatingPoint(anomaly_threshold=3),
    cost=CountedCost(params=1, macs=1),
    budget=Budget(),
)
OLD = {"model.onnx": b"old", "README.md": b"card", "firmware/a.c": b"a"}
NEW = {"model.onnx": b"new", "README.md": b"card", "model.tflite": b"t"}


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def assert_rejected(output_directory, files, match):
    before = read_files(output_directory.parent)
    with pytest.raises(UserError, match=match):
        write_export(output_directory, files, MANIFEST)
    assert read_files(output_directory.parent) == before


@pytest.fixture
def output_directory(tmp_path):
    write_export(tmp_path / "out", OLD, MANIFEST)
    return tmp_path / "out"


def test_second_export_removes_files_of_first(output_directory):
    write_export(output_directory, NEW, MANIFEST)
    assert {path.name for path in output_directory.iterdir()} == {*NEW, "export.json"}
    assert (output_directory / "model.onnx").read_bytes() == b"new"
    assert read_export_manifest(output_directory).model_copy(update={"files": {}}) == MANIFEST


def test_user_added_files_are_kept(output_directory):
    added = {"notes.txt": b"mine", "firmware/main.c": b"mine too"}
    for name, content in added.items():
        (output_directory / name).write_bytes(content)
    write_export(output_directory, NEW, MANIFEST)
    assert read_files(output_directory).items() >= (added | NEW).items()


@pytest.mark.parametrize("name", ["README.md", "firmware/a.c", "model.tflite"], ids=["replaced", "removed", "added"])
def test_user_edited_file_is_not_overwritten(output_directory, name):
    (output_directory / name).write_bytes(b"mine")
    assert_rejected(output_directory, NEW, f"your version of {name}")


def test_edited_manifest_is_rejected(output_directory):
    values = json.loads((output_directory / "export.json").read_text())
    values["operating"]["anomaly_threshold"] = 9
    (output_directory / "export.json").write_text(json.dumps(values))
    assert_rejected(output_directory, NEW, "edited")


@pytest.mark.parametrize("files", [{"thesis.tex": "x"}, {"export.json": '{"format": 1}'}, {"export.json": "["}])
def test_foreign_directory_is_rejected(tmp_path, files):
    (tmp_path / "out").mkdir()
    for name, text in files.items():
        (tmp_path / "out" / name).write_text(text)
    assert_rejected(tmp_path / "out", NEW, "other files|did not write")


def test_output_file_is_rejected(tmp_path):
    (tmp_path / "file").write_text("x")
    assert_rejected(tmp_path / "file", NEW, "not a directory")


def test_empty_working_directory_is_accepted(tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    write_export(Path(), OLD, MANIFEST)
    assert read_files(tmp_path / "empty").items() >= OLD.items()


def test_symbolic_links_are_not_followed(output_directory):
    (output_directory / "firmware").rename(output_directory.parent / "project")
    (output_directory / "firmware").symlink_to(output_directory.parent / "project")
    assert_rejected(output_directory, NEW, "firmware/a.c")


def test_interrupted_export_can_be_replaced(output_directory, monkeypatch):
    write = destination.write_atomic

    def write_until_disk_full(path, content):
        if path.name == "model.tflite":
            raise OSError("no space left")
        write(path, content)

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(destination, "write_atomic", write_until_disk_full)
        write_export(output_directory, NEW, MANIFEST)
    with pytest.raises(UserError, match="has no export"):
        read_export_manifest(output_directory)
    write_export(output_directory, OLD, MANIFEST)
    assert (
        read_files(output_directory).keys() == {*OLD, "export.json"}
        and read_files(output_directory).items() >= OLD.items()
    )
