import pytest

from nas.errors import UserError
from nas.files import check_output_directory, check_output_file, register_output_file, write_private


@pytest.mark.parametrize("names", [[], [".DS_Store"], ["marker.json", "other.txt"]])
def test_empty_or_marked_directory_is_accepted(tmp_path, names):
    for name in names:
        (tmp_path / name).touch()
    check_output_directory(tmp_path, ["marker.json"])
    assert sorted(path.name for path in tmp_path.iterdir()) == names


def test_foreign_directory_error_names_option(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(UserError, match="--probes"):
        check_output_directory(tmp_path, ["marker.json"], option="--probes")


def test_link_to_input_is_rejected_as_output(tmp_path):
    (tmp_path / "labels.csv").touch()
    (tmp_path / "link.csv").symlink_to("labels.csv")
    with pytest.raises(UserError, match="is an input"):
        check_output_file(tmp_path / "link.csv", [tmp_path / "labels.csv"])


def test_only_unedited_own_output_is_replaceable(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("a")
    with pytest.raises(UserError, match="did not write"):
        check_output_file(path)
    register_output_file(path)
    check_output_file(path)
    (tmp_path / "copy.csv").write_text("a")
    path.write_text("edited")
    for name in ("table.csv", "copy.csv"):
        with pytest.raises(UserError, match="did not write"):
            check_output_file(tmp_path / name)


@pytest.mark.parametrize("name", ["table.json", "table.xls", "table"])
def test_mismatched_extension_is_rejected(tmp_path, name):
    with pytest.raises(UserError, match=r"\.csv or \.xlsx"):
        check_output_file(tmp_path / name)


def test_new_directory_with_file_extension_is_rejected(tmp_path):
    check_output_directory(tmp_path / "release-1.2")
    with pytest.raises(UserError, match="takes a directory"):
        check_output_directory(tmp_path / "model.tflite")


def test_private_file_and_existing_directory_are_restricted_to_owner(tmp_path):
    (tmp_path / "private").mkdir(mode=0o755)
    write_private(path := tmp_path / "private" / "names.json", "{}")
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)
