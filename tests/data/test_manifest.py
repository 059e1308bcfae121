import shutil
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

from nas.data import digests
from nas.data.load import DataOptions, load_frames, read_frames, split_frames
from nas.data.summary import check_images
from nas.data.tasks import TASK_DROPPED
from nas.errors import UserError
from nas.task import PAPER_TASKS, UNKNOWN, Task
from tests.helpers import layouts
from tests.helpers.manifests import count_classes, find_warning, get_study_splits, split_rows


@pytest.fixture
def manifest(tmp_path):
    return layouts.write_manifest(tmp_path / "set", studies=4)


def test_spelling_and_row_order_do_not_change_frames(manifest):
    original = load_frames([manifest])
    table = pd.read_csv(manifest).sample(frac=1, random_state=0)
    table["path"] = ".\\" + table["path"].str.replace("/", "\\")
    table["organ"] = table["organ"].replace({"small intestine": "Small Bowel", "esophagus": "OESOPHAGUS"})
    table["anomaly"] = [
        ["Yes", "true"][row % 2] if flag else [" no", "FALSE", "0.0"][row % 3] for row, flag in table["anomaly"].items()
    ]
    table.columns = table.columns.str.title()
    table.to_csv(manifest.with_name("variant.csv"), sep=";", index=False, encoding="utf-8-sig")
    table.to_excel(manifest.with_name("variant.xlsx"), index=False, startrow=2)
    for name in ("variant.csv", "variant.xlsx"):
        variant = load_frames([manifest.with_name(name)])
        assert variant.compute_fingerprint() == original.compute_fingerprint()
        assert list(variant.table["path"]) == list(original.table["path"])
        assert variant.table["given_path"][0] == ".\\p1\\0.png"
    assert original.tasks == PAPER_TASKS
    assert original.ordered and not original.simulated


def test_fingerprint_ignores_location(manifest, tmp_path):
    moved = shutil.copytree(manifest.parent, tmp_path / "moved", copy_function=shutil.copy)
    assert load_frames([moved]).compute_fingerprint() == load_frames([manifest]).compute_fingerprint()


def test_fingerprint_changes_with_image(manifest):
    before = load_frames([manifest]).compute_fingerprint()
    layouts.write_frame(manifest.parent / "p1/0.png", "colon")
    assert load_frames([manifest]).compute_fingerprint() != before


def test_fingerprint_changes_with_label(manifest):
    before = load_frames([manifest]).compute_fingerprint()
    manifest.write_text(manifest.read_text().replace("mouth,0", "mouth,1", 1))
    assert load_frames([manifest]).compute_fingerprint() != before


def test_empty_labels_are_unknown(tmp_path):
    frames = split_rows(tmp_path, {"study": list("abcd"), "anomaly": ["1", "", "NA", "0"]})
    assert list(frames.labels("anomaly")) == [1, UNKNOWN, UNKNOWN, 0]
    assert not frames.ordered


def test_extra_column_needs_task_option(tmp_path):
    rows = {"study": list("abcd"), "anomaly": [1, 0, 1, 0], "View": ["good", "poor", "Good", ""]}
    frames = split_rows(tmp_path, rows)
    assert [task.name for task in frames.tasks] == ["anomaly"]
    assert find_warning(frames, "unread_columns").private_details == "view"
    assert list(split_rows(tmp_path, rows, tasks=["view"]).labels("view")) == [0, 1, 0, UNKNOWN]


def test_task_with_one_class_is_dropped(tmp_path):
    frames = split_rows(tmp_path, {"anomaly": [1, 0], "organ": "colon"})
    assert find_warning(frames, TASK_DROPPED).subject == "organ"


def test_warning_texts_hold_no_private_names(tmp_path):
    table = pd.DataFrame({"path": ["secret/1.png", "secret/2.png"], "study": "secret", "secret_column": "x"})
    table.to_csv(tmp_path / "secret.csv", index=False)
    frames = split_frames([tmp_path / "secret.csv"])
    assert [warning.code for warning in frames.warnings] == ["data_read", "unread_columns", "images_absent"]
    assert all("secret" in warning.private_details and "secret" not in warning.text for warning in frames.warnings)


def test_custom_organs_keep_their_order(tmp_path):
    frames = split_rows(tmp_path, {"organ": ["ileum", "jejunum", "stomach"]}, organs=["Stomach", "jejunum", "ileum"])
    assert frames.tasks == (Task("organ", ("stomach", "jejunum", "ileum")),)


def test_anomaly_option_selects_labels(tmp_path):
    frames = split_rows(
        tmp_path, {"study": list("abcd"), "label": ["ulcer", "bubble", "", "polyp"]}, anomalies=["Ulcer"]
    )
    assert list(frames.labels("anomaly")) == [1, 0, UNKNOWN, 0]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ({"study": ["P1", "p2", "p1"], "split": ["train", "val", "test"]}, {}, r"'P1' is in train \(row 2\) and test"),
        ({"anomaly": [0, 2]}, {}, "row 3: anomaly is '2'"),
        ({"organ": ["colon", "liver"]}, {}, "row 3: organ is 'liver'.*--organs"),
        ({"split": ["train", "holdout"]}, {}, "row 3: split is 'holdout'"),
        ({"study": ["a", ""]}, {}, "row 3: study is empty"),
        ({"study": ["a", "a"], "frame": [1, "1.5"]}, {}, "row 3: frame is '1.5'"),
        ({"study": ["a", "a"], "frame": [1, 1]}, {}, "rows 2 and 3 .* same study and frame"),
        ({"path": ["a.png", "./a.png"], "anomaly": [0, 1]}, {}, "rows 2 and 3 .* different values"),
        ({"path": []}, {}, "lists no images"),
        ({"anomaly": [0, 1]}, {"tasks": ["view"]}, "no column 'view'"),
        ({"label": ["ulcer", "polyp"]}, {"anomalies": ["ulcr"]}, "did you mean 'ulcer'"),
        ({"device": ["PillCam"]}, {"devices": ["olympus"]}, "its devices are pillcam"),
    ],
)
def test_invalid_manifest_is_rejected(tmp_path, rows, options, message):
    with pytest.raises(UserError, match=message):
        split_rows(tmp_path, rows, **options)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,study\na,1\nb,2\nc,3\n", "nothing to learn"),
        ("path,study,anomaly\na,1,0\nb,1,1\nc,2,1\n", "no frames are left for"),
        ("path,split,anomaly\na,train,0\nb,val,1\nc,test,1\n", "fewer than two anomaly classes"),
    ],
)
def test_untrainable_data_is_rejected(tmp_path, text, message):
    (tmp_path / "m.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        load_frames([tmp_path / "m.csv"])


@pytest.mark.parametrize("large", [False, True])
def test_duplicates_stay_in_later_split(manifest, monkeypatch, large):
    if large:
        monkeypatch.setattr(digests, "DECODE_LIMIT", 0)
    original = load_frames([manifest])
    train, val, test = (list(original.split(name).table["path"]) for name in ("train", "val", "test"))
    for source, duplicate in ((test[0], train[0]), (test[0], val[0]), (val[1], train[1]), (train[2], train[3])):
        shutil.copy(source, duplicate)
    frames = load_frames([manifest])
    assert set(original.table["path"]) - set(frames.table["path"]) == {train[0], val[0], train[1]}
    assert "2 train and 1 val" in find_warning(frames, "duplicates_dropped").text


def test_duplicate_in_other_format_is_dropped(manifest):
    original = load_frames([manifest])
    duplicate = original.split("train").table["path"][0]
    with Image.open(original.split("test").table["path"][0]) as image:
        image.save(duplicate, "BMP")
    assert duplicate not in set(load_frames([manifest]).table["path"])


def test_file_digest_collision_is_not_a_duplicate(manifest, monkeypatch):
    monkeypatch.setattr(digests, "DECODE_LIMIT", 0)
    original = load_frames([manifest])
    for split, colour in (("train", 1), ("test", 2)):
        image = Image.new("RGB", (96, 96))
        image.putpixel((0, 0), colour)
        image.save(original.split(split).table["path"][0], "BMP")
    assert len(load_frames([manifest])) == len(original)


def test_two_data_sets_are_merged(tmp_path):
    paths = [layouts.write_rhode_island(tmp_path / "organs"), layouts.write_class_directories(tmp_path / "findings")]
    frames = load_frames(paths)
    assert [task.name for task in frames.tasks] == ["organ", "anomaly"]
    assert frames.ordered
    assert ((frames.labels("organ") == UNKNOWN) != (frames.labels("anomaly") == UNKNOWN)).all()
    for split in ("train", "val", "test"):
        assert all(all(count_classes(frames.split(split), task.name).values()) for task in frames.tasks)


def test_repeated_data_set_is_rejected(manifest):
    with pytest.raises(UserError, match="passed twice"):
        load_frames([manifest, manifest])


def test_study_in_two_data_sets_has_one_split(tmp_path):
    studies = [f"p{n}" for n in range(12)]
    split_rows(tmp_path / "a", {"study": studies * 2, "anomaly": [0] * 12 + [1] * 12})
    split_rows(tmp_path / "b", {"study": studies * 2, "organ": ["colon"] * 12 + ["stomach"] * 12})
    splits = get_study_splits(load_frames([tmp_path / "a", tmp_path / "b"]))
    assert all(splits[f"1/{study}"] == splits[f"2/{study}"] for study in studies)


def test_unlabelled_images_are_read_for_prediction(manifest):
    frames = read_frames([manifest.parent / "p1"], tasks=PAPER_TASKS)
    assert list(frames.table["given_path"]) == [f"{number}.png" for number in range(24)]
    assert (frames.labels("organ") == UNKNOWN).all()
    assert len(read_frames([manifest.parent / "p1/3.png"])) == 1


def test_labels_are_encoded_as_model_classes(manifest):
    frames = read_frames([manifest], DataOptions(), tasks=[Task("organ", ("stomach", "colon"))])
    assert list(frames.labels("organ")[:24]) == [-1] * 6 + [0] * 5 + [-1] * 9 + [1] * 4


def test_misspelt_ignored_task_is_rejected(manifest):
    with pytest.raises(UserError, match=r"--ignore-task.*did you mean 'anomaly'"):
        load_frames([manifest], DataOptions(ignore_tasks=("anomally",)))


@pytest.mark.parametrize("missing", [0, 2])
def test_large_data_set_lists_missing_images(manifest, monkeypatch, missing):
    monkeypatch.setattr(digests, "DECODE_LIMIT", 10)
    deleted_paths = list(load_frames([manifest]).table["path"][5 : 5 + missing])
    for path in deleted_paths:
        Path(path).unlink()
    images = check_images(load_frames([manifest]))
    assert (images["absent"], images["bad"], images["first_bad"]) == (
        False,
        missing,
        dict.fromkeys(deleted_paths, "missing"),
    )


@pytest.mark.parametrize(
    ("zero", "one"),
    [("0E+00", "1E+00"), ("0,00E+00", "1,00E+00"), ("0.0e0", "10e-1"), ("-0", "+1"), ("00", "01"), (".0", "1.")],
)
def test_flag_accepts_any_number_format(manifest, zero, one):
    original = load_frames([manifest])
    table = pd.read_csv(manifest)
    table.assign(anomaly=table["anomaly"].map({0: zero, 1: one})).to_csv(manifest, index=False)
    assert load_frames([manifest]).compute_fingerprint() == original.compute_fingerprint()


def test_scientific_notation_is_normalised(tmp_path):
    rows = ["1.00E+05,2E+00,0E+00", "100000,2,0", "1E5,1.0E+01,ulcer", "1E5,2.5E+00,ulcer"]
    text = "\n".join(f"{n}.png,{row}" for n, row in enumerate(rows))
    (tmp_path / "frames.csv").write_text(f"path,study,label,findings\n{text}")
    frames = split_frames([tmp_path / "frames.csv"], DataOptions(tasks=("findings",)))
    assert frames.table["study"].nunique() == 2  # with no sign, `1E5` is a name
    assert [task.name for task in frames.tasks] == ["label", "findings:ulcer"]
    assert frames.tasks[0].classes == ("2", "2.5e+00", "10")
