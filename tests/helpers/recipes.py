"""A tiny architecture and a YAML writer, for tests of `nas train`."""

from pathlib import Path

import yaml
from click.testing import CliRunner, Result

from nas.cli.main import main

TINY_ARCHITECTURE = {
    "backbone": "small",
    "resolution": 32,
    "stem_width": 8,
    "stem_activation": "relu",
    "blocks": [{"stage": 1, "kernel": 3, "width": 8, "stride": 2, "activation": "relu"}],
    "last_width": 16,
    "last_activation": "relu",
    "head": {"kind": "linear"},
}


def write_yaml(path: Path, **values) -> Path:
    """Write `values` to the YAML file `path`, and return `path`."""
    path.write_text(yaml.safe_dump(values))
    return path


def invoke_nas(*arguments, exit_code: int = 0) -> Result:
    """Run `nas` in this process with these `arguments`, assert its `exit_code`, and return the result."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result
