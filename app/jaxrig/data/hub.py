"""A Hugging Face id or a folder, as a local folder. huggingface_hub downloads and caches."""

import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxrig.util.errors import UsageError, closest

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_TRY_LATER = (429, 500, 502, 503, 504)
_RETRIES = 5
_QUIET_SECONDS = 2  # a download that is quicker shows no progress bar
_SPELLING = "check the spelling of owner/name; for a private model, set HF_TOKEN"
# What the hub means, and the remedy, by its status and by whether the request had a token.
_ANSWERS = {
    (401, True): ("rejects your token", "set HF_TOKEN to a valid token; a public model needs none"),
    (401, False): ("asks for a token, as for a private or a misspelt model", _SPELLING),
    (403, True): ("denies your token access", "give HF_TOKEN the permissions to read this model"),
    (403, False): ("denies access", "set HF_TOKEN, and check any proxy's rules"),
    (404, True): ("shows no such model", f"{_SPELLING} to a token that may read it"),
    (404, False): ("shows no such model", _SPELLING),
    (429, True): ("limits your account's requests", "try again in a few minutes"),
    (429, False): ("limits this host's requests", "try again in a few minutes, or set HF_TOKEN"),
}
_FAILS = ("fails", "try again later, or give a folder that holds the files")


def fetch(name: str, patterns: Sequence[str], key: str) -> Path:
    """The folder of `name`, with those of its files that match. `key` is the setting it came from.

    Subfolders such as onnx/ are downloaded only if a pattern has a slash.
    """
    folder = Path(os.path.expanduser(name))
    if os.path.isdir(folder):
        return folder.absolute()
    if os.path.exists(folder):
        raise UsageError(f"{key}={name} is a file", remedy=f"give its folder: {folder.parent}")
    if not _HUB_ID.fullmatch(name):
        raise _no_folder(name, key)
    for attempt in range(_RETRIES + 1):
        try:
            return _download(name, patterns)
        except Exception as error:  # which HTTP library raises depends on the client's version
            # The client wraps some refusals in "not found in the cache".
            cause = error.__cause__ if isinstance(error, FileNotFoundError) else None
            failure = cause or error
        response: Any = getattr(failure, "response", None)
        if getattr(response, "status_code", None) not in _TRY_LATER or attempt == _RETRIES:
            break
        asked = response.headers.get("Retry-After", "")  # the client retries only a file
        time.sleep(int(asked) if asked.isdecimal() else 2**attempt)
    raise _explained(failure, name, key)


def _download(name: str, patterns: Sequence[str]) -> Path:
    """From the commit that this host has listed, so that files which are there need no network."""
    from huggingface_hub import constants, snapshot_download, utils

    class Bar(utils.tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options, delay=_QUIET_SECONDS)

    spelt = name.replace("/", "--")
    repository, commit = Path(constants.HF_HUB_CACHE, f"models--{spelt}"), None
    if (repository / "trees").is_dir() and (repository / "refs/main").is_file():
        commit = (repository / "refs/main").read_text().strip() or None
    folder = snapshot_download(
        name,
        revision=commit,
        allow_patterns=list(patterns),
        ignore_patterns=None if "/" in "".join(patterns) else "*/*",
        tqdm_class=Bar,
    )
    return Path(folder)


def _no_folder(name: str, key: str) -> UsageError:
    page = re.match(r"https?://[^/]+/([^/]+/[^/?#]+)", name)
    if page:
        return UsageError(f"{key}={name} is an address", remedy=f"give the id: {key}={page[1]}")
    return UsageError(
        f"{key}={name}: there is no such folder, and a hub id looks like owner/name",
        closest=_closest_folder(name),
        remedy="check the path; in the container, keep the folder under data/ or outputs/",
    )


def _closest_folder(name: str) -> str | None:
    path = Path(os.path.expanduser(name))
    match = closest(path.name, (other.name for other in path.parent.glob("*")))
    return str(path.with_name(match)) if match else None


def _explained(error: BaseException, name: str, key: str) -> UsageError:
    from huggingface_hub import constants, errors

    endpoint, response = constants.ENDPOINT, getattr(error, "response", None)
    if isinstance(error, errors.HFValidationError):
        return _no_folder(name, key)
    if isinstance(error, errors.GatedRepoError):
        cause = "the hub's model is gated"
        remedy = f"ask for access at {endpoint}/{name}, then set HF_TOKEN to that account's token"
    elif response is not None:
        has_token = "Authorization" in response.request.headers
        meaning, remedy = _ANSWERS.get((response.status_code, has_token), _FAILS)
        words = response.headers.get("X-Error-Message", "no reason given")
        cause = f"the hub {meaning} (HTTP {response.status_code}: {words})"
    elif constants.HF_HUB_OFFLINE:
        cause = "the hub's cache lacks its files"
        remedy = "unset HF_HUB_OFFLINE, or give a folder that holds the files"
    elif isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        cause = f"it cannot be stored in {constants.HF_HUB_CACHE}: {error.strerror}"
        remedy = "free space or fix the folder's owner, or set HF_HOME"
    else:
        cause = f"{endpoint} cannot be reached: {' '.join(str(error).split())[:200]}"
        remedy = f"check HTTPS_PROXY; or give the folder of `hf download {name} --local-dir FOLDER`"
    if os.path.isdir(os.path.dirname(name)):
        remedy = f"check the path. If it is a model of the hub, {remedy}"
    return UsageError(
        f"{key}={name}: there is no such folder, and {cause}",
        closest=_closest_folder(name),
        remedy=remedy,
    )
