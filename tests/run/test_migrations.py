import json
from pathlib import Path

import pytest

from nas.messages import LEGACY_CODE
from nas.run.folder import Run
from nas.run.migrations import parse_legacy_warning, upgrade_record
from nas.run.records import read_export_manifest

ROOT = Path(__file__).parents[2]
STORED_RUNS = [*sorted(path.parent for path in ROOT.glob("tests/stored/*/front.json")), ROOT / "reports/example"]


@pytest.mark.parametrize(
    ("stored_text", "expected_text"),
    [
        ("Read SECRET as csv: 1,200 frames in 8 studies.", "Read the data as csv: 1,200 frames in 8 studies."),
        (
            "Data set 2: Read SECRET as x as csv: 9 frames in 3 studies.",
            "Data set 2: Read the data as csv: 9 frames in 3 studies.",
        ),
        ("Columns not read: a,\nSECRET.", "Some columns were not read."),
        ("Not read, as they are not images: SECRET.", "Some files were not read, as they are not images."),
        (
            "Left out, as metadata.csv does not list them: SECRET.",
            "Frames that the metadata does not list were left out.",
        ),
        ("Left out 2 missing or corrupt images: SECRET.", "Left out 2 missing or corrupt images."),
        ("Left out 2 frames also in a later split, such as SECRET.", "Left out 2 frames also in a later split."),
        ("Only labels: no images were found, such as SECRET.", "Only labels: no images were found."),
        ("t003 failed in full training: OSError: SECRET", "t003 failed in full training."),
        ("Read 3 of 4. No frames or no labels for: SECRET.", "Read 3 of 4."),
        ("Unknown: the capsule of SECRET; took one.", "Unknown: the capsule of some studies; took one."),
        ("Read 3 of 4. No frames for: SECRET.", "Read 3 of 4."),
        (
            "The supernet of SECRET is where this one's starts.",
            "The supernet of another run is where this one's starts.",
        ),
        ("The supernet of SECRET is reused, with trials.", "The supernet of another run is reused, with trials."),
    ],
)
def test_names_move_to_private_details(stored_text, expected_text):
    warning = parse_legacy_warning(stored_text)
    assert (warning.code, warning.text) == (LEGACY_CODE, expected_text)
    assert warning.format_with_details() == stored_text


def test_text_without_names_is_unchanged():
    assert parse_legacy_warning("Nothing private.").format_with_details() == "Nothing private."


def test_nested_notes_are_split():
    battery = {"notes": ["Columns not read: b."]}
    evaluation = {"notes": ["Columns not read: a."], "battery": battery}
    upgrade_record({"rivals": [{"test": evaluation}]})
    assert {record["warnings"][0].text for record in (evaluation, battery)} == {"Some columns were not read."}


def test_typed_warnings_are_not_parsed_again():
    values = {"notes": ["text: SECRET"], "warnings": [{"code": "a", "text": "text.", "private_details": "SECRET"}]}
    expected = json.dumps(values)
    upgrade_record(values)
    assert json.dumps(values) == expected


@pytest.mark.parametrize(
    ("stored", "in_run", "in_export"), [(True, "capsule", None), (False, "none", "none"), ("photo", "photo", "photo")]
)
def test_boolean_augment_becomes_mode(stored, in_run, in_export):
    values = {"augment": stored, "training": {"augment": stored}}
    upgrade_record(values)
    assert values == {"augment": in_export, "training": {"augment": in_run}}


def count_notes(value):
    if isinstance(value, dict):
        return len(value.get("notes", ())) + count_notes(list(value.values()))
    return sum(map(count_notes, value)) if isinstance(value, list) else 0


@pytest.mark.parametrize("run_directory", STORED_RUNS, ids=lambda path: path.name)
def test_stored_run_keeps_every_note(run_directory):
    run = Run(run_directory)
    for record, path in ((run.read_front(), run.front_path), (run.read_settings(), run.settings_path)):
        assert count_notes(record.model_dump(mode="json")) == count_notes(json.loads(path.read_bytes()))
        assert "manifest.csv" not in record.warnings[0].text
        assert list(record.notes) == json.loads(path.read_bytes())["notes"]


@pytest.mark.parametrize("directory", sorted(ROOT.glob("tests/stored/exports/*")), ids=lambda path: path.name)
def test_stored_export_opens(directory):
    assert read_export_manifest(directory).id == json.loads((directory / "export.json").read_bytes())["id"]
