import shutil

import numpy as np
import pandas as pd
import pytest

from benchmarks.support.galar_labels import write_galar_labels
from nas.data.load import DataOptions, load_frames, split_frames
from nas.data.pixels import inspect_images, stream_pixels
from nas.data.readers.galar import PAPER_PATHOLOGIES
from nas.errors import UserError
from tests.helpers import layouts
from tests.helpers.manifests import count_classes, find_warning, get_study_splits

OFFICIAL = DataOptions(official_split=True)


@pytest.mark.parametrize(
    ("name", "size", "tasks"),
    [
        ("manifest", 192, ["organ", "anomaly"]),
        ("galar", 192, ["organ", "anomaly"]),
        ("rhode_island", 168, ["organ"]),
        ("kvasir_capsule", 144, ["anomaly", "label"]),
        ("cv2024", 152, ["anomaly", "label"]),
        ("classes", 120, ["anomaly"]),
    ],
)
def test_layout_matches_labels_to_images(tmp_path, name, size, tasks):
    layouts.LAYOUTS[name](tmp_path / "download")
    # Archives unpack into a wrapper directory, so users may pass either level.
    frames = load_frames([tmp_path / "download" if name == "manifest" else tmp_path])
    assert (len(frames), [task.name for task in frames.tasks]) == (size, tasks)
    assert all(len(splits) == 1 for splits in get_study_splits(frames).values())
    assert frames.table.groupby("study")["frame"].is_monotonic_increasing.all()
    pixels = next(stream_pixels(frames, [layouts.IMAGE_SIZE]))[layouts.IMAGE_SIZE].astype(int)
    if "organ" in tasks:
        colours = np.array([layouts.ORGAN_COLOURS[organ] for organ in frames.tasks[0].classes])
        nearest_organs = np.abs(pixels[:, :4].mean(axis=(1, 2))[:, None] - colours).sum(axis=2).argmin(axis=1)
        np.testing.assert_array_equal(nearest_organs, frames.labels("organ"))
    if "anomaly" in tasks:
        np.testing.assert_array_equal(pixels[:, 24, 24, 0] < 30, frames.labels("anomaly"))
    for split in ("train", "val", "test"):
        assert all(all(count_classes(frames.split(split), task).values()) for task in tasks)


@pytest.fixture(scope="module")
def galar(tmp_path_factory):
    return layouts.write_galar(tmp_path_factory.mktemp("galar"))


def test_galar_uses_official_test_studies(galar):
    frames = load_frames([galar])
    assert set(frames.split("test").table["study"]) == {"61", "62"}
    assert set(frames.split("val").table["device"]) == {"olympus", "pillcam"}
    assert "5-38, 41-60, 63-80" in find_warning(frames, "studies_absent").private_details


def test_galar_anomalies_follow_selected_findings(galar):
    frames = load_frames([galar])
    assert set(frames.table["findings"]) == {"", "ulcer", "hematin"}
    assert count_classes(frames, "anomaly")["anomaly"] == 64
    assert count_classes(load_frames([galar], DataOptions(anomalies=PAPER_PATHOLOGIES)), "anomaly")["anomaly"] == 32


def test_galar_filters_by_device(galar):
    assert not {"39", "40"} & set(load_frames([galar], DataOptions(devices=["PillCam"])).table["study"])


def test_galar_prefers_corrected_labels(tmp_path):
    root = layouts.write_galar(tmp_path, studies=(1, 2, 61))
    (root / "20251215_Labels_Updated").mkdir()
    labels = pd.read_csv(root / "Galar_labels_and_metadata/Labels/1.csv").assign(cancer="True", polyp=0.0)
    labels.loc[0, "section"] = None
    labels[::-1].to_csv(root / "20251215_Labels_Updated/1.csv", index=False)
    frames = load_frames([root])
    assert frames.labels("anomaly")[:24].all() and find_warning(frames, "corrected_labels")
    assert list(frames.labels("organ")[:2]) == [-1, 0]
    assert not load_frames([root], DataOptions(original_labels=True)).labels("anomaly")[0]


def test_galar_partly_unpacked_and_rearranged(tmp_path):
    root = layouts.write_galar(tmp_path, studies=(1, 2, 3, 61))
    shutil.rmtree(root / "Galar_Frames_61_to_70")
    (root / "Galar_Frames_1_to_10").rename(root / "images")
    (root / "images/3").rename(root / "images/003")
    frames = load_frames([root])
    assert set(frames.table["study"]) == {"1", "2", "3"}
    assert "4-80" in find_warning(frames, "studies_absent").private_details
    assert find_warning(frames, "official_test_absent")
    assert inspect_images(frames).min_side == layouts.IMAGE_SIZE


def test_galar_without_images_reads_labels(tmp_path):
    root = layouts.write_galar(tmp_path, studies=(1, 2, 3, 61))
    for directory in root.glob("Galar_Frames_*"):
        shutil.rmtree(directory)
    frames = load_frames([root])
    assert len(frames) == 96
    assert find_warning(frames, "images_absent")
    with pytest.raises(UserError, match=r"96 of 96 images .*unpack"):
        inspect_images(frames)


def test_galar_without_frame_column_is_rejected(tmp_path):
    root = layouts.write_galar(tmp_path, studies=(1, 2))
    file = root / "Galar_labels_and_metadata/Labels/1.csv"
    pd.read_csv(file).drop(columns="frame").to_csv(file, index=False)
    with pytest.raises(UserError, match=r"1\.csv: no column named frame"):
        load_frames([root])


def test_galar_without_labels_is_rejected(tmp_path):
    root = layouts.write_galar(tmp_path, studies=(1, 2))
    shutil.rmtree(root / "Galar_labels_and_metadata")
    with pytest.raises(UserError, match="none of Galar's label files"):
        load_frames([root])


def test_rhode_island_keeps_official_test_studies(tmp_path):
    root = layouts.write_rhode_island(tmp_path)
    regrouped = load_frames([root])
    official = load_frames([root], OFFICIAL)
    for frames in (regrouped, official):
        assert set(frames.split("test").table["study"]) == {"s001", "s002"}
    assert set(official.split("val").table["given_path"]) == set(pd.read_csv(root / "path_valid.csv")["path"])
    assert find_warning(regrouped, "official_split_replaced")
    assert find_warning(official, "official_split_leaks")


def test_kvasir_capsule_official_folds(tmp_path):
    official = load_frames([layouts.write_kvasir_capsule(tmp_path)], OFFICIAL)
    test_names = {path.rsplit("/")[-1] for path in official.split("test").table["path"]}
    assert test_names == set(pd.read_csv(tmp_path / "split_1.csv")["filename"])


def test_kvasir_capsule_without_metadata(tmp_path):
    frames = load_frames([layouts.write_kvasir_capsule(tmp_path)])
    assert count_classes(frames, "label") == {"blood fresh": 24, "foreign body": 24, "normal": 96}
    assert load_frames([tmp_path / "labelled_images"]).compute_fingerprint() == frames.compute_fingerprint()


def test_kvasir_capsule_partial_download(tmp_path):
    shutil.rmtree(layouts.write_kvasir_capsule(tmp_path) / "labelled_images/blood_fresh")
    assert "blood fresh" in find_warning(load_frames([tmp_path]), "classes_absent").text


def test_cv2024_official_parts(tmp_path):
    root = layouts.write_cv2024(tmp_path)
    official = load_frames([root], OFFICIAL)
    assert (official.table["given_path"].str.startswith("validation") == (official.table["split"] == "test")).all()


def test_cv2024_recovers_studies_with_or_without_workbooks(tmp_path):
    root = layouts.write_cv2024(tmp_path)
    frames = load_frames([root])
    assert {"aiims ulcer1", "000000000000000a", "see-ai run 1"} <= set(frames.table["study"])
    for workbook in root.glob("*/*.xlsx"):
        workbook.unlink()
    assert set(load_frames([root]).table["path"]) == set(frames.table["path"])


def test_class_directories_split_in_natural_order(tmp_path):
    frames = load_frames([layouts.write_class_directories(tmp_path)])
    bleeding = frames.take(frames.labels("anomaly") == 1).table
    assert list(bleeding["given_path"]) == [f"bleeding/img{number}.jpg" for number in range(1, 61)]
    assert list(bleeding["split"]) == ["train"] * 42 + ["val"] * 9 + ["test"] * 9


@pytest.mark.parametrize(
    ("names", "tasks"),
    [
        (["Ulcer", "polyp"], {"label": ("polyp", "ulcer")}),
        (["1", "10", "2"], {"label": ("1", "2", "10")}),
        (["colon", "Small_Bowel"], {"organ": ("small intestine", "colon")}),
        (["Normal", "ulcer", "pylorus"], {"anomaly": ("normal", "anomaly"), "label": ("normal", "pylorus", "ulcer")}),
    ],
)
def test_class_directories_under_split_directories(tmp_path, names, tasks):
    for split, count in (("Train", 4), ("test", 1)):
        for name in names:
            for number in range(count):
                layouts.write_frame(tmp_path / split / name / f"{number}.png")
    frames = load_frames([tmp_path])
    assert {task.name: task.classes for task in frames.tasks} == tasks
    assert (frames.table["given_path"].str.startswith("test") == (frames.table["split"] == "test")).all()


def test_misspelt_kvasir_class_is_rejected(tmp_path):
    metadata = layouts.write_kvasir_capsule(tmp_path) / "metadata.csv"
    metadata.write_text(metadata.read_text().replace("Blood - fresh", "Blood \u2013 Fresh", 1))
    assert count_classes(load_frames([tmp_path]), "label")["blood fresh"] == 24
    metadata.write_text(metadata.read_text().replace("Foreign Body", "Foreign", 1))
    with pytest.raises(UserError, match="row 7: finding_class is 'Foreign'"):
        load_frames([tmp_path])


def test_directories_next_to_manifest_are_not_classes(tmp_path):
    layouts.write_manifest(tmp_path, studies=3).rename(tmp_path / "frames.csv")
    with pytest.raises(UserError, match=r"to read frames\.csv, pass its path"):
        load_frames([tmp_path])


def test_unknown_layout_is_rejected(tmp_path):
    with pytest.raises(UserError, match="Pass a manifest"):
        load_frames([tmp_path])


def test_published_galar_counts(reference_data, tmp_path):
    write_galar_labels(reference_data / "galar/events.csv", tmp_path, studies=range(61, 81))
    frames = split_frames([tmp_path], DataOptions(anomalies=PAPER_PATHOLOGIES))
    assert list(count_classes(frames, "organ").values()) == [265, 397, 16_510, 175_716, 41_667]
    assert count_classes(frames, "anomaly")["anomaly"] == 15_890


def test_published_kvasir_capsule_counts(reference_data):
    frames = load_frames([reference_data / "kvasir_capsule"])
    assert (len(frames), frames.table["study"].nunique()) == (47_229, 43)
    assert [count_classes(frames, "label")[name] for name in ("normal", "erosion", "ulcer")] == [34_338, 506, 854]
    assert (
        "7 videos"
        in find_warning(load_frames([reference_data / "kvasir_capsule"], OFFICIAL), "official_split_leaks").text
    )


def test_published_cv2024_counts(reference_data):
    frames = load_frames([reference_data / "cv2024"], OFFICIAL)
    assert (len(frames) - len(frames.split("test")), len(frames.split("test"))) == (37_607, 16_132)
    assert list(count_classes(frames.split("test"), "label").values()) == [
        497,
        359,
        1155,
        297,
        340,
        343,
        12287,
        500,
        286,
        68,
    ]


def test_published_rhode_island_counts(reference_data):
    frames = load_frames([reference_data / "rhode_island"])
    assert frames.table["study"].nunique() == 339
    assert list(count_classes(frames, "organ").values()) == [2266, 2877, 8063, 2927]


def test_wcebleedgen_as_manifest(reference_data):
    frames = load_frames([reference_data / "wcebleedgen/manifest.csv"])
    manifest = pd.read_csv(reference_data / "wcebleedgen/manifest.csv")
    dropped = manifest[~manifest["path"].isin(frames.table["given_path"])]  # near-duplicates of a later split's frames
    assert dict(frames.table[["given_path", "split"]].values) == dict(
        manifest.drop(dropped.index)[["path", "split"]].values
    )
    assert 0 < len(dropped) < 50 and "test" not in set(dropped["split"])


def test_wcebleedgen_as_class_directories(reference_data):
    frames = load_frames([reference_data / "wcebleedgen"], DataOptions(layout="classes"))
    assert count_classes(frames, "anomaly") == {"normal": 1167, "anomaly": 1295}
