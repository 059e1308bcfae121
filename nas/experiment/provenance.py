"""Recording the software and the inputs that produce a run."""

import platform
from importlib.metadata import version
from pathlib import Path

import torch

from nas.experiment.config import RunConfig, SearchConfig
from nas.messages import Message
from nas.model.pretrained import IMAGENET, NO_WEIGHTS, PRETRAINED_CONFIGS
from nas.run.folder import Run
from nas.run.records import Provenance, RunSettings, compute_weights_digest

_DIGEST_LENGTH = 16  # hexadecimal digits, as in a run's settings


def create_provenance(config: RunConfig, settings: RunSettings) -> Provenance:
    """Return the provenance of a new run with this `config` and these `settings`."""
    weights, digest = _describe_start_weights(config, settings)
    return Provenance(
        **_get_versions(),
        seed=settings.seed,
        data_digest=settings.fingerprint,
        weights=weights,
        weights_digest=digest[:_DIGEST_LENGTH] or None,
    )


def list_version_warnings(provenance: Provenance | None) -> list[Message]:
    """Return a warning if the run with this `provenance` was started with other versions than those installed."""
    changes = [
        f"{key.removesuffix('_version')} {installed}, not {getattr(provenance, key)}"
        for key, installed in _get_versions().items()
        if provenance and installed != getattr(provenance, key)
    ]
    text = f"The run was resumed with other versions than it started with: {'; '.join(changes)}."
    return [Message("versions_changed", text)] if changes else []


def _get_versions() -> dict[str, str]:
    """Return the installed versions of `nas`, Python and torch, by their fields in `Provenance`."""
    return {
        "nas_version": version("nas"),
        "python_version": platform.python_version(),
        "torch_version": str(torch.__version__),
    }


def _describe_start_weights(config: RunConfig, settings: RunSettings) -> tuple[str, str]:
    """Return the kind of weights that the run starts from, and their file's digest, which is empty if there is none."""
    if isinstance(config, SearchConfig) and config.source:
        source = Run(Path(config.source))
        paths = [source.supernet_path, *source.find_parents().values()]
        return "run", compute_weights_digest(paths[-1]) if paths[-1].is_file() else ""
    architecture = settings.space.base if settings.space else settings.recipe.architecture
    if not architecture:  # FuseCaps is trained from scratch
        return NO_WEIGHTS, ""
    if settings.training.weights == IMAGENET:
        return IMAGENET, PRETRAINED_CONFIGS[architecture.backbone].sha256
    kind, _, digest = settings.training.weights.partition(" ")
    return kind, digest
