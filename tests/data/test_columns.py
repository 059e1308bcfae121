import pandas as pd
import pytest

from nas.data.inputs import open_data
from nas.data.load import DataOptions, read_frames
from nas.data.names import normalise_id, split_findings
from nas.errors import UserError
from nas.task import UNKNOWN
from tests.helpers.manifests import find_warning

PATIENTS = [f"patient {name}" for name in "abcdefgh" for _ in range(3)]


def read_rows(directory, rows, **options):
    table = pd.DataFrame(rows)
    if "file" not in table:
        table["path"] = [f"{row}.png" for row in range(len(table))]
    table.to_csv(directory / "rows.csv", index=False)
    return read_frames([directory / "rows.csv"], DataOptions(**options))


def count_patients(frames):
    return frames.table["patient"].nunique()


@pytest.mark.parametrize("header", ["study_id", "VideoID", "patient_uid", "exam", "StudyInstanceUID", "Subject No."])
def test_common_id_spelling_groups_frames(tmp_path, header):
    assert count_patients(read_rows(tmp_path, {header: PATIENTS})) == 8


@pytest.mark.parametrize("header", ["record_id", "case", "Hospital Number", "id", "accession", "potilas"])
def test_unread_id_stops_until_settled(tmp_path, header):
    with pytest.raises(UserError, match=r"rows.csv.*row 2: 'patient a'.*--column patient=.*--ignore-column"):
        read_rows(tmp_path, {header: PATIENTS})
    assert count_patients(read_rows(tmp_path, {header: PATIENTS}, column_headers={"patient": header})) == 8
    assert count_patients(read_rows(tmp_path, {header: PATIENTS}, ignore_columns=[header])) == 1


def test_second_id_column_is_rejected_only_if_it_joins_patients(tmp_path):
    rows = {"patient": PATIENTS, "patient_name": PATIENTS, "image_id": range(24), "patient_age": 50, "class_id": 1}
    assert count_patients(read_rows(tmp_path, rows)) == 8
    with pytest.raises(UserError, match="'mrn'"):
        read_rows(tmp_path, rows | {"mrn": [row // 6 for row in range(24)]})


def test_time_column_of_images_is_rejected(tmp_path):
    with pytest.raises(UserError, match="--ignore-column timestamp"):
        read_rows(tmp_path, {"Timestamp": [0.5, 1.0]})


def test_mapping_replaces_standard_column(tmp_path):
    rows = {"file": ["a.png", "b.png"], "label": ["x", "y"], "Diagnosis": ["ulcer", "polyp"]}
    frames = read_rows(tmp_path, rows, column_headers={"path": "File", "label": "Diagnosis"})
    assert frames.tasks[0].classes == ("polyp", "ulcer")


@pytest.mark.parametrize(
    ("headers", "pattern"),
    [
        ({"patient": "whom"}, "no column 'whom'"),
        ({"patinet": "who"}, "did you mean 'patient'"),
        ({"anomaly": "who"}, "row 2 .*: who is 'a'"),
    ],
)
def test_invalid_mapping_is_rejected(tmp_path, headers, pattern):
    with pytest.raises(UserError, match=pattern):
        read_rows(tmp_path, {"who": ["a", "b"]}, column_headers=headers)


@pytest.mark.parametrize(
    "visits",
    [
        {"study": [visit for visit in ("baseline", "month 6") * 4 for _ in range(3)]},
        {"study": [f"arm {row // 9}" for row in range(24)]},
        {"study": [f"arm {row // 6}" for row in range(24)], "frame": [0, 1, 2] * 8},
    ],
)
def test_visit_labels_do_not_merge_patients(tmp_path, visits):
    frames = read_rows(tmp_path, {"patient": PATIENTS, **visits})
    assert count_patients(frames) == frames.table["study"].nunique() == 8


def test_mistyped_patient_id_is_merged(tmp_path):
    frames = read_rows(tmp_path, {"patient": [*PATIENTS[:-1], "ptient h"], "study": [row // 3 for row in range(24)]})
    assert count_patients(frames) == 8
    assert "ptient h" in find_warning(frames, "patients_merged").private_details


def test_combining_marks_distinguish_ids():
    names = ["कमल", "कमला", "कोमल", "มาน", "มีนา", "มินา"]
    assert len(set(map(normalise_id, names))) == len(names)
    assert normalise_id("Jose\u0301-01") == normalise_id("JOSÉ 1")


@pytest.mark.parametrize("text", ["ulcer|blood", "Ulcer, blood", "ulcer ;blood;", "ulcer\nblood", "['ulcer', 'blood']"])
def test_findings_are_split(text):
    assert split_findings(text) == ["ulcer", "blood"]


def test_findings_are_not_split_inside_parentheses():
    assert split_findings("ulcer (small, flat), blood") == ["ulcer (small, flat)", "blood"]


@pytest.mark.parametrize("column", ["findings", "label"])
def test_anomaly_is_derived_from_any_list(tmp_path, column):
    frames = read_rows(tmp_path, {column: ["none", "ulcer, blood", "blood; ulcer", "blood"]}, anomalies=["ulcer"])
    assert frames.labels("anomaly").tolist() == [0, 1, 1, 0]


def test_compound_finding_is_rejected(tmp_path):
    with pytest.raises(UserError, match="'ulcer/blood' may be a list"):
        read_rows(tmp_path, {"findings": ["ulcer", "ulcer/blood"]}, anomalies=["ulcer"])


def test_separator_keeps_empty_cells_unknown(tmp_path):
    frames = read_rows(tmp_path, {"label": ["a|b", "b", "", "none"]})
    assert frames.labels("label:a").tolist() == [1, 0, UNKNOWN, 0]


def test_dataframe_is_read_like_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = {"patient": [1.0, 1.0, 2.0], "anomaly": [True, None, False], "findings": [["a", "b"], None, []]}
    table = pd.DataFrame(rows, pd.Index(["x/0.png", "x/1.png", "/y/2.png"], name="path"))
    with open_data(table) as paths:
        frames = read_frames(paths, DataOptions(tasks=["findings"]))
    assert not paths[0].exists()
    assert frames.table["given_path"].tolist() == list(table.index)
    assert frames.table["path"].tolist() == [f"{tmp_path}/x/0.png", f"{tmp_path}/x/1.png", "/y/2.png"]
    assert frames.get_label_matrix().tolist() == [[1, 1, 1], [UNKNOWN] * 3, [0, 0, 0]]
