"""`nas data` never overwrites the user's data, and its warnings hold no absolute path."""

from pathlib import Path

import pytest
from click.testing import CliRunner
from PIL import Image

from nas.cli.main import main
from nas.data.load import DataOptions, load_frames


@pytest.fixture
def manifest(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """Three studies of four distinct frames, listed by absolute path."""
    monkeypatch.setenv("NAS_CACHE_DIR", str(tmp_path / "cache"))
    rows = ["path,study,anomaly,split"]
    for study, split in enumerate(("train", "val", "test")):
        (tmp_path / split).mkdir()
        for frame in range(4):
            image_path = tmp_path / split / f"{frame}.png"
            Image.new("RGB", (8, 8), (study, frame, 0)).save(image_path)
            rows.append(f"{image_path},s{study},{frame % 2},{split}")
    path = tmp_path / "manifest.csv"
    path.write_text("\n".join(rows) + "\n")
    return path


@pytest.mark.parametrize(("option", "name"), [("--bad-images", "manifest.csv"), ("--sheet", "train/0.png")])
def test_output_never_replaces_input(manifest: Path, option: str, name: str) -> None:
    output_path = manifest.parent / name
    original_content = output_path.read_bytes()
    result = CliRunner().invoke(main, ["data", str(manifest), option, str(output_path)])
    assert result.exit_code == 2
    assert option in result.output
    assert output_path.read_bytes() == original_content


@pytest.mark.parametrize(
    ("option", "name"), [("--bad-images", "b.csv"), ("--bad-images", "b.xlsx"), ("--sheet", "0.png")]
)
def test_previous_output_is_replaced(manifest: Path, option: str, name: str) -> None:
    for _ in range(2):
        result = CliRunner().invoke(main, ["data", str(manifest), option, str(manifest.parent / name)])
        assert result.exit_code == 0, result.output


def test_warnings_name_files_by_relative_path_in_private_details(manifest: Path) -> None:
    root = manifest.parent
    (root / "train/0.png").write_bytes((root / "test/0.png").read_bytes())
    (root / "val/1.png").unlink()
    warnings = load_frames([manifest], DataOptions(skip_bad_images=True)).warnings
    private_details = " ".join(warning.private_details for warning in warnings)
    assert "train/0.png" in private_details
    assert "val/1.png" in private_details
    assert not any(".png" in warning.text for warning in warnings)
    assert not any(str(root) in warning.format_with_details() for warning in warnings)
