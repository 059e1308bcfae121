import pytest

from nas.errors import UserError
from nas.settings import Count, Settings, load_settings, locate_settings


class Limits(Settings):
    limit: Count


def read_limits(tmp_path, content):
    path = tmp_path / "limits.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_settings(Limits, "budget", path)


@pytest.mark.parametrize("text", ["1000000", "1_000_000", "1,000,000", "1e6", "1M", "1000k", "1.0 M", "01000000"])
def test_number_formats_are_equivalent(tmp_path, text):
    assert read_limits(tmp_path, f"limit: {text}").limit == 1_000_000


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_are_read(tmp_path, encoding):
    assert read_limits(tmp_path, "# µJ\r\nlimit: 5\r\n".encode(encoding)).limit == 5


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("limit: 1,5", "not a number"),
        ("limit: 1:30", "not a number"),
        ("limit: yes", "not yes or no"),
        ("limit: .inf", "limit"),
        ("limt: 1", "did you mean 'limit'"),
        ("limit: 1\nlimit: 2", "set twice"),
        ("- 1", "key: value"),
        ("limit: [", "cannot read it as YAML"),
        ("#" * (2 << 20), "at most 1 MiB"),
        ("limit: &a [*a]", "at most 100,000 values"),
    ],
    ids=range(10),
)
def test_invalid_yaml_error_names_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read_limits(tmp_path, content)


def test_built_in_names_resolve_in_any_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert locate_settings("budget", "capsule_1M") == locate_settings("budget", "budgets/capsule_1M.yaml")
    with pytest.raises(UserError, match="no such budget"):
        locate_settings("budget", "mine/capsule_1M.yaml")
