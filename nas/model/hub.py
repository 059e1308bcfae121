"""Downloading pretrained weights from huggingface.co."""

from hashlib import file_digest
from pathlib import Path
from unittest.mock import patch

from nas.errors import UserError
from nas.host import isolate_host

WEIGHTS_FILE = "model.safetensors"
_MAX_TIMEOUT_S = 86_400  # a practically infinite HF_HUB_ETAG_TIMEOUT overflows the client's `poll` call


def find_cached_weights(repository: str) -> Path | None:
    """Return the path of the weights of `repository` in the hub's local cache, or None if they are not there."""
    with isolate_host():
        from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(repository, WEIGHTS_FILE)
    return Path(cached) if isinstance(cached, str) else None


def download_weights(repository: str, *, remedy: str, sha256: str | None = None) -> Path:
    """Return the path of the weights of `repository`. A cached file is used without contacting the hub.

    Args:
        repository: The model's name on huggingface.co.
        remedy: The end of the error message, which says how to proceed without the download.
        sha256: The digest that the file must have, if it is known.

    Raises:
        UserError: The download fails, or the file has another digest.
    """
    with isolate_host():
        from huggingface_hub import constants, hf_hub_download

    # The client reads its environment variables on import, which the host program may have done already.
    timeout_s = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_S)
    try:
        with patch.multiple(constants, HF_HUB_DISABLE_TELEMETRY=True, HF_HUB_ETAG_TIMEOUT=timeout_s):
            path = find_cached_weights(repository) or Path(hf_hub_download(repository, WEIGHTS_FILE))
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        raise UserError(
            f"cannot get the weights {repository} from huggingface.co ({_describe_root_cause(error)}). "
            f"Download its {WEIGHTS_FILE} elsewhere and pass {remedy}"
        ) from error
    if sha256:
        with path.open("rb") as file:
            digest = file_digest(file, "sha256").hexdigest()
        if digest != sha256:
            raise UserError(
                f"{path.resolve()}: the weights {repository} have the SHA-256 {digest}, expected {sha256}. "
                f"Delete that file to download it again, or pass {remedy}"
            )
    return path


def _describe_root_cause(error: BaseException) -> str:
    """Return the type and message of the exception that caused `error`, such as a proxy's or a certificate's."""
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
