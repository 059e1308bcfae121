import pytest

from nas.errors import UserError
from nas.experiment.config import SearchConfig
from nas.search import teacher_options
from nas.search.teacher_options import resolve_teacher


def test_recorded_name_has_digest_and_no_path(tmp_path):
    (tmp_path / "private.pth").write_bytes(b"abc")
    config = SearchConfig(teacher="timm:timm/resnet18", teacher_weights=str(tmp_path / "private.pth"))
    assert resolve_teacher(config, None, "imagenet") == "timm:resnet18 file ba7816bf8f01cfea"  # SHA-256's test vector


def test_weights_without_teacher_model_are_rejected():
    with pytest.raises(UserError, match="--teacher-weights"):
        resolve_teacher(SearchConfig(teacher="none", teacher_weights="weights.pth"), None, "imagenet")


@pytest.mark.parametrize(("cached_path", "expected"), [("model.safetensors", "imagenet"), (None, "none")])
def test_offline_search_uses_only_a_cached_teacher(cached_path, expected, monkeypatch):
    monkeypatch.setattr(teacher_options, "find_cached_weights", lambda _: cached_path)
    assert resolve_teacher(SearchConfig(unlabelled=["frames"]), None, "file 0123") == expected
