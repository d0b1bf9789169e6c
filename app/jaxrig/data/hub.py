"""A Hugging Face id or a folder, as a local folder. huggingface_hub downloads and caches."""

import os
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from jaxrig.util.errors import UsageError, closest

MODEL, DATA_SET = "model", "dataset"  # the client's names
# In words, in the address of its page, and for `hf download`.
_KINDS = {MODEL: ("model", "", ""), DATA_SET: ("data set", "datasets/", " --repo-type dataset")}
Answer = TypeVar("Answer")
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_TRY_LATER = (429, 500, 502, 503, 504)
_RETRIES = 5
_QUIET_SECONDS = 2  # a download that is quicker shows no progress bar
_SPELLING = "check the spelling of owner/name; for a private {what}, set HF_TOKEN"
# What the hub means, and the remedy, by its status and by whether the request had a token.
_ANSWERS = {
    (401, True): (
        "rejects your token",
        "set HF_TOKEN to a valid token; a public {what} needs none",
    ),
    (401, False): ("asks for a token, as for a private or a misspelt {what}", _SPELLING),
    (403, True): ("denies your token access", "give HF_TOKEN the permissions to read this {what}"),
    (403, False): ("denies access", "set HF_TOKEN, and check any proxy's rules"),
    (404, True): ("shows no such {what}", f"{_SPELLING} to a token that may read it"),
    (404, False): ("shows no such {what}", _SPELLING),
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
    return asked(lambda: download(name, patterns), name, key)


def asked(ask: Callable[[], Answer], name: str, key: str, kind: str = MODEL) -> Answer:
    """What `ask` gets from the hub, which may be busy. `name` is the value of `key`."""
    for attempt in range(_RETRIES + 1):
        try:
            return ask()
        except Exception as error:  # which HTTP library raises depends on the client's version
            # The client wraps some refusals in "not found in the cache".
            cause = error.__cause__ if isinstance(error, FileNotFoundError) else None
            failure = cause or error
        response: Any = getattr(failure, "response", None)
        if getattr(response, "status_code", None) not in _TRY_LATER or attempt == _RETRIES:
            break
        wait = response.headers.get("Retry-After", "")  # the client retries only a file
        time.sleep(int(wait) if wait.isdecimal() else 2**attempt)
    raise _explained(failure, name, key, kind)


def download(
    name: str, patterns: Sequence[str], kind: str = MODEL, revision: str | None = None
) -> Path:
    """From the commit that this host has listed, so that files which are there need no network."""
    from huggingface_hub import constants, snapshot_download, utils

    class Bar(utils.tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options, delay=_QUIET_SECONDS)

    spelt = name.replace("/", "--")
    repository, commit = Path(constants.HF_HUB_CACHE, f"{kind}s--{spelt}"), revision
    if not revision and (repository / "trees").is_dir() and (repository / "refs/main").is_file():
        commit = (repository / "refs/main").read_text().strip() or None
    folder = snapshot_download(
        name,
        repo_type=kind,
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
        closest=closest_path(name),
        remedy="check the path; in the container, keep the folder under data/ or outputs/",
    )


def closest_path(name: str) -> str | None:
    """With a near name in place of the first one that is not there."""
    path = Path(os.path.expanduser(name))
    slip = next((each for each in reversed(path.parents) if not os.path.exists(each)), path)
    match = closest(slip.name, (other.name for other in slip.parent.glob("*")))
    return str(slip.parent / match / path.relative_to(slip)) if match else None


def _explained(error: BaseException, name: str, key: str, kind: str) -> UsageError:
    from huggingface_hub import constants, errors

    endpoint, response = constants.ENDPOINT, getattr(error, "response", None)
    what, page, option = _KINDS[kind]
    repository = re.split("[:@]", name)[0]
    if isinstance(error, errors.HFValidationError):
        return _no_folder(name, key)
    if isinstance(error, errors.GatedRepoError):
        cause = f"the hub's {what} is gated"
        page = f"{endpoint}/{page}{repository}"
        remedy = f"ask for access at {page}, then set HF_TOKEN to that account's token"
    elif isinstance(error, errors.RevisionNotFoundError):
        cause = f"the hub's {what} has no such revision"
        remedy = "give a branch, a tag or a commit after the @"
    elif response is not None:
        has_token = "Authorization" in response.request.headers
        answer = _ANSWERS.get((response.status_code, has_token), _FAILS)
        meaning, remedy = (each.format(what=what) for each in answer)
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
        command = f"hf download {repository}{option} --local-dir FOLDER"
        remedy = f"check HTTPS_PROXY; or give the folder of `{command}`"
    if kind == DATA_SET or os.path.isdir(os.path.dirname(name)):
        remedy = f"check the path. If it is a {what} of the hub, {remedy}"
    return UsageError(
        f"{key}={name}: there is no such folder, and {cause}",
        closest=closest_path(name),
        remedy=remedy,
    )
