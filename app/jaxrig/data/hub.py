"""A Hugging Face id or a folder, as a local folder.

The files live in huggingface_hub's own cache. Only the hub knows which files a repository has, so
its answer is kept in jaxrig's cache, with the commit. From then on, a request for files that are
there needs neither the network nor the library, and all files come from that one commit.
"""

import fnmatch
import json
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

from jaxrig.data.needs import library
from jaxrig.errors import UsageError, closest, say, warn
from jaxrig.folders import only_one
from jaxrig.paths import cache_dir, writable_dir, write_json

FORMAT = 1
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_ANSWER_SECONDS = 20
_TRY_LATER = (429, 500, 502, 503, 504)
_RETRIES = 5
_OFFLINE_SECONDS = 3600  # how long a listing that was made without the hub stands


class Listing(TypedDict):
    format: int
    folder: str  # the snapshot, whose name is its commit
    files: dict[str, int | None]  # with their sizes
    expires: float | None  # set where the hub was out of reach, and `files` is what the cache had


def fetch(name: str, patterns: Sequence[str], key: str) -> Path:
    """The folder of `name`, with those of its files that match. `key` is the setting it came from.

    A `*` does not match a slash, so subfolders such as onnx/ are not downloaded.
    """
    folder = Path(os.path.expanduser(name))
    if os.path.isdir(folder):
        return folder.absolute()
    if os.path.exists(folder):
        raise UsageError(f"{key}={name} is a file", remedy=f"give its folder: {folder.parent}")
    if not _HUB_ID.fullmatch(name):
        raise _no_folder(name, key)
    record = cache_dir() / "hub" / f"{name.replace('/', '--')}.json"
    if ready := _ready(record, patterns):
        return ready
    writable_dir(record.parent, "JAXRIG_CACHE_DIR")
    with only_one(record.with_suffix(".lock"), f"downloading {name}"):
        return _ready(record, patterns) or _download(name, patterns, key, record)


def _read(record: Path) -> Listing | None:
    try:
        listing: Listing = json.loads(record.read_text())
    except (OSError, ValueError):
        return None
    return listing if listing["format"] == FORMAT and os.path.isdir(listing["folder"]) else None


def _matching(listing: Listing, patterns: Sequence[str]) -> list[str]:
    return [
        file
        for file in listing["files"]
        if any(file.count("/") == p.count("/") and fnmatch.fnmatchcase(file, p) for p in patterns)
    ]


def _missing(listing: Listing, patterns: Sequence[str]) -> list[str]:
    wanted = _matching(listing, patterns)
    return [file for file in wanted if not Path(listing["folder"], file).exists()]


def _ready(record: Path, patterns: Sequence[str]) -> Path | None:
    listing = _read(record)
    if listing is None or _missing(listing, patterns):
        return None
    expires = listing["expires"]
    if expires is not None and (time.time() > expires or not _matching(listing, patterns)):
        return None
    return Path(listing["folder"])


def _download(name: str, patterns: Sequence[str], key: str, record: Path) -> Path:
    hub = library("huggingface_hub", f"{key}={name}, which is not a folder here,")
    listing = _read(record)
    try:
        if listing is None or listing["expires"] is not None:
            listing = _list(name, patterns)
        folder = Path(listing["folder"])
        missing = _missing(listing, patterns)
        for number, file in enumerate(missing, 1):
            size = listing["files"][file] or 0
            amount = f", {size / 1e6:,.0f} MB" if size >= 1e6 else ""
            say(f"downloading {name}: {file} ({number} of {len(missing)}{amount})")
            hub.hf_hub_download(name, file, revision=folder.name, cache_dir=folder.parents[2])
        folder.mkdir(parents=True, exist_ok=True)
    except Exception as error:  # which HTTP library raises depends on the client's version
        raise _explained(error, name, key) from None
    write_json(record, listing)
    return folder


def _model_info(name: str) -> dict[str, Any]:
    """The client retries a download, but its `model_info` gives up at the first 429."""
    from huggingface_hub import constants, utils

    utils.validate_repo_id(name)
    response = utils.http_backoff(
        "GET",
        f"{constants.ENDPOINT}/api/models/{name}",
        params={"blobs": True},  # for the files' sizes
        headers=utils.build_hf_headers(),
        timeout=_ANSWER_SECONDS,
        max_retries=_RETRIES,
        retry_on_status_codes=_TRY_LATER,
        retry_on_exceptions=(),  # a host with no network goes to its cache at once
    )
    utils.hf_raise_for_status(response)
    return response.json()


def _list(name: str, patterns: Sequence[str]) -> Listing:
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}").absolute()
    try:
        info = _model_info(name)
    except Exception as error:
        listing = _list_cached(repository)
        if listing is None or not _matching(listing, patterns):
            raise
        warn(f"the hub did not list {name} ({_first_line(error)}); using {listing['folder']}")
        return listing
    files = {file["rfilename"]: file.get("size") for file in info["siblings"]}
    folder = repository / "snapshots" / info["sha"]
    return Listing(format=FORMAT, folder=str(folder), files=files, expires=None)


def _list_cached(repository: Path) -> Listing | None:
    """What another program, such as `hf download`, has left in the cache."""
    main = repository / "refs" / "main"
    if not main.is_file():
        return None
    folder = repository / "snapshots" / main.read_text().strip()
    paths = [path for path in folder.rglob("*") if path.is_file()]
    return Listing(
        format=FORMAT,
        folder=str(folder),
        files={str(path.relative_to(folder)): None for path in paths},
        expires=time.time() + _OFFLINE_SECONDS,
    )


def _first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:200]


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
    try:
        beside = [other.name for other in path.parent.iterdir()]
    except OSError:
        return None
    match = closest(path.name, beside)
    return str(path.with_name(match)) if match else None


def _refusal(response: Any) -> tuple[str, str]:
    """What an answer of the hub means, and the remedy."""
    status, words = response.status_code, response.headers.get("X-Error-Message")
    answer = f"HTTP {status}: {words}" if words else f"HTTP {status}"
    has_token = "Authorization" in response.request.headers
    if status == 401 and has_token:
        return (
            f"the hub rejects your token ({answer})",
            "set HF_TOKEN to a valid token, or run `hf auth login`; a public model needs none",
        )
    if status == 401:  # it does not tell a stranger which private models exist
        return (
            f"the hub asks for a token ({answer}), as it does for a private or a misspelt model",
            "check the spelling of owner/name; for a private model, set HF_TOKEN",
        )
    if status == 403 and has_token:
        return (
            f"the hub denies your token access ({answer})",
            "set HF_TOKEN to a token with the permissions to read this model, and check any proxy",
        )
    if status == 403:
        return f"the hub denies access ({answer})", "set HF_TOKEN, and check any proxy's rules"
    if status == 404:
        return (
            "the hub shows no such model",
            "check the spelling of owner/name; for a private model, set HF_TOKEN to a token that "
            "may read it",
        )
    if status == 429:
        return (
            f"the hub still limits this host's requests ({answer})",
            "try again in a few minutes; with HF_TOKEN set, the limit is your account's own",
        )
    return f"the hub fails ({answer})", "try again later, or give a folder that holds the files"


def _explained(error: Exception, name: str, key: str) -> UsageError:
    from huggingface_hub import constants, errors

    # The client wraps some refusals in "not found in the cache".
    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__
    response = getattr(error, "response", None)
    if isinstance(error, errors.GatedRepoError):
        return UsageError(
            f"{key}={name} is gated",
            remedy=f"ask for access at {constants.ENDPOINT}/{name}, then set HF_TOKEN to a token "
            "of that account",
        )
    if isinstance(error, errors.HFValidationError):
        return _no_folder(name, key)
    if response is not None:
        meaning, remedy = _refusal(response)
        if os.path.isdir(os.path.dirname(name)):
            remedy = f"check the path. If it is a model of the hub, {remedy}"
        return UsageError(
            f"{key}={name}: there is no such folder, and {meaning}",
            closest=_closest_folder(name),
            remedy=remedy,
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return UsageError(
            f"{key}={name} is not a folder and not in the cache, and HF_HUB_OFFLINE is set",
            closest=_closest_folder(name),
            remedy="unset HF_HUB_OFFLINE, or give a folder that holds the files",
        )
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return UsageError(
            f"cannot store {name} in {constants.HF_HUB_CACHE}: {error.strerror}",
            remedy="free space or fix the folder's owner, or set HF_HOME",
        )
    return UsageError(
        f"{key}={name} is not a folder, and {constants.ENDPOINT} cannot be reached: "
        f"{_first_line(error)}",
        closest=_closest_folder(name),
        remedy=f"check the network and HTTPS_PROXY; or run `hf download {name} --local-dir FOLDER` "
        "on another host, and give that folder",
    )
