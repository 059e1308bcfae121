"""No patient, study or group of duplicates is in two splits, whatever the inputs."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from nas.data.load import split_frames
from nas.errors import UserError
from tests.helpers.manifests import find_warning
from tests.helpers.videos import generate_texture

SPLITS = ("train", "val", "test")
STUDY_COUNT = 10


@st.composite
def generate_manifests(draw):
    """Return tables that list some of one cohort's studies, each with its own columns, spellings and splits."""
    patients = draw(st.lists(st.integers(0, 7), min_size=STUDY_COUNT, max_size=STUDY_COUNT))
    tables = []
    for _ in range(draw(st.integers(1, 3))):
        studies = sorted(draw(st.sets(st.integers(0, STUDY_COUNT - 1), min_size=3)))
        spelling = draw(st.sampled_from(["{}{}", "{}-{:03}", "{} {}"]))
        table = pd.DataFrame({"true_study": np.repeat(studies, 2), "anomaly": [0, 1] * len(studies)})
        table["study"] = [spelling.format("S", study) for study in table["true_study"]]
        if draw(st.booleans()):
            table["patient"] = [spelling.format("p", patients[study]) for study in table["true_study"]]
        if draw(st.booleans()):
            splits = draw(st.lists(st.sampled_from(["", "", *SPLITS]), min_size=8, max_size=8))
            table["split"] = [splits[patients[study]] for study in table["true_study"]]
        table["image"] = draw(st.lists(st.integers(0, 2000), min_size=len(table), max_size=len(table), unique=True))
        tables.append(table)
    return tables, patients


@pytest.mark.slow
@settings(
    max_examples=30, derandomize=True, deadline=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
)
@given(generate_manifests())
def test_generated_manifests_are_disjoint_or_rejected(tmp_path_factory, generated):
    tables, patients = generated
    directory = tmp_path_factory.mktemp("manifests")
    named_studies = {study for table in tables if "patient" in table for study in table["true_study"]}
    # The oracle: studies are one patient only if manifests name the patient of both.
    groups = {study: f"p{patients[study]}" if study in named_studies else f"s{study}" for study in range(STUDY_COUNT)}
    for number, table in enumerate(tables):
        table["path"] = [f"{number}_{row}.png" for row in table.index]
        for row in table.itertuples():
            generate_texture(row.image, 4).save(directory / row.path)
        table.drop(columns=["true_study", "image"]).to_csv(directory / f"{number}.csv", index=False)
    rows = pd.concat(tables).set_index("path")
    rows = rows.assign(group=rows["true_study"].map(groups), split=rows.get("split", "")).fillna({"split": ""})
    specified = rows[rows["split"] != ""]
    manifests = [directory / f"{number}.csv" for number in range(len(tables))]
    if (specified.groupby("group")["split"].nunique() > 1).any():
        with pytest.raises(UserError, match="one split"):
            split_frames(manifests)
        return
    result = split_frames(manifests).table
    rows["assigned"] = pd.Series(result["split"].astype("str").to_numpy(), result["given_path"])
    for unit in ("group", "image"):
        assert rows.groupby(unit)["assigned"].nunique().max() == 1
    assert rows["image"].duplicated(keep=False)[rows["assigned"].isna()].all()  # only duplicates are dropped
    assert not ((rows["split"] == "test") & (rows["assigned"] != "test")).any()


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """The rows of 8 patients with 6 frames each, which are saved as PNG and as JPEG."""
    directory = tmp_path_factory.mktemp("cohort")
    numbers = np.arange(48)
    for number in numbers:
        for suffix in ("png", "jpg"):
            generate_texture(number).save(directory / f"{number}.{suffix}", quality=95)
    paths = [str(directory / f"{number}.png") for number in numbers]
    return pd.DataFrame({"path": paths, "patient": numbers // 6, "anomaly": numbers % 2})


def split_table(directory, table):
    table.to_csv(directory / "frames.csv", index=False)
    return split_frames([directory / "frames.csv"])


def copy_as_jpeg(rows, **columns):
    return rows.assign(path=rows["path"].str.replace(".png", ".jpg"), **columns)


@pytest.mark.slow
def test_patients_under_two_ids_get_one_split(cohort, tmp_path):
    copies = copy_as_jpeg(cohort[cohort.index % 6 < 4])
    frames = split_table(tmp_path, pd.concat([cohort, copies.assign(patient=copies["patient"] + 100)]))
    patients = frames.table["path"].str.extract(r"(\d+)\.\w+$")[0].astype(int) // 6
    assert frames.table.groupby(patients)["split"].nunique().max() == 1
    assert (len(frames), frames.table["split"].nunique()) == (80, 3)
    assert find_warning(frames, "patients_merged")


@pytest.mark.parametrize(("copy_count", "is_rejected"), [(2, False), (4, True)])
def test_second_id_in_another_specified_split_is_rejected(cohort, tmp_path, copy_count, is_rejected):
    table = cohort.assign(split=[SPLITS[patient % 3] for patient in cohort["patient"]])
    table = pd.concat([table, copy_as_jpeg(table[:copy_count], patient=99, split="test")])
    if is_rejected:
        with pytest.raises(UserError, match=r"'0' is in train .*frames\.csv.* '99' is in test .*share images"):
            split_table(tmp_path, table)
    else:
        assert len(split_table(tmp_path, table)) == len(cohort)


def test_conflicting_splits_of_two_manifests_are_rejected(cohort, tmp_path):
    table = cohort.assign(study=cohort["patient"] + 50, split=[SPLITS[patient % 3] for patient in cohort["patient"]])
    table.to_csv(tmp_path / "a.csv", index=False)
    copy_as_jpeg(table[:6], split="test").drop(columns="patient").to_csv(tmp_path / "b.csv", index=False)
    with pytest.raises(UserError, match=r"'0' is in train \(.*a\.csv\) and '50' is in test \(.*b\.csv\)"):
        split_frames([tmp_path / "a.csv", tmp_path / "b.csv"])


def test_copies_with_different_classes_are_named(cohort, tmp_path):
    generate_texture(0).save(tmp_path / "copy.png")
    frames = split_table(tmp_path, pd.concat([cohort, cohort[:1].assign(path="copy.png", anomaly=1)]))
    details = find_warning(frames, "label_conflicts").private_details
    assert "/0.png" in details
    assert "copy.png" in details


def test_crops_named_after_one_original_are_duplicates(tmp_path):
    names = ["train/a/1", "train/a/2", "train/b/1", "train/b/3", "valid/a/4", "valid/b/5", "test/a/1", "test/b/6"]
    for index, name in enumerate(names):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        generate_texture(index).save(tmp_path / f"{name}_jpg.rf.{index:032x}.jpg")
    paths = split_frames([tmp_path]).table["path"]
    assert set(paths.str.extract(r"(\w+/\w/\d)_jpg")[0]) == set(names) - {"train/a/1"}
