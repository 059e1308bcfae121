"""Isolation from the host program: telemetry is off while `nas` runs, and the process's state is restored after it."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

# Users hold patient data. These libraries read their switches on import.
_TELEMETRY_SWITCHES = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
# scikit-learn sets this on import, once, so that torch and faiss can each load an OpenMP runtime on macOS.
_OPENMP_DEFAULTS = {"KMP_DUPLICATE_LIB_OK": "True"}


@contextmanager
def isolate_host() -> Iterator[None]:
    """Turn the libraries' telemetry off inside the block, and restore the environment and the log levels on exit.

    Import ONNX Runtime and `huggingface_hub` only inside such a block. Changes that other libraries make, on import or
    in a call, are reverted too. A logger that is created inside the block keeps its level.
    """
    environment = os.environ.copy()
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    levels = {logger: logger.level for logger in loggers if isinstance(logger, logging.Logger)}
    _set_environment(_OPENMP_DEFAULTS | environment | _TELEMETRY_SWITCHES)
    try:
        yield
    finally:
        _set_environment(environment)
        for logger, level in levels.items():
            if logger.level != level:
                logger.setLevel(level)


def _set_environment(environment: dict[str, str]) -> None:
    """Make `os.environ` equal to `environment`. Equal variables are not touched, as other threads may read them."""
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    for name, value in environment.items() - os.environ.items():
        os.environ[name] = value
