"""Hardware-aware neural architecture search for capsule endoscopy.

The functions of `nas.api` are available here. Each is imported on first use, so `import nas` loads no other library.
"""

from typing import TYPE_CHECKING

from nas.errors import UserError
from nas.host import isolate_host as _isolate_host

if TYPE_CHECKING:
    from nas.api import evaluate_models, export_model, load_run, predict_frames, review_study, run_search, train_model

__all__ = [
    "UserError",
    "evaluate_models",
    "export_model",
    "load_run",
    "predict_frames",
    "review_study",
    "run_search",
    "train_model",
]


def __getattr__(name: str) -> object:
    """Return the function `name` of `nas.api`, or the package's version for `__version__`."""
    if name == "__version__":
        from importlib.metadata import version

        return version("nas")
    if name not in __all__:
        raise AttributeError(f"module 'nas' has no attribute {name!r}")
    with _isolate_host():
        from nas import api
    return getattr(api, name)


def __dir__() -> list[str]:
    """Return the public names, for completion in a shell or a notebook."""
    return [*__all__, "__version__"]
