"""A SageMaker training job that starts one command on every instance.

SageMaker describes the job in a file. The variables come from a toolkit in its own images.
"""

import json
from collections.abc import Mapping
from pathlib import Path

from jaxrig.cluster.launchers import LEFT_OVER, Cluster, one_per_host
from jaxrig.util.errors import UsageError

HOSTS = "SM_HOSTS"  # ["algo-1","algo-2"]
HOST = "SM_CURRENT_HOST"
ARGUMENT = "train"  # with which SageMaker starts an image
_BASE_VARIABLE, _BASE = "SAGEMAKER_BASE_DIR", "/opt/ml"
_RESOURCES = "input/config/resourceconfig.json"


def _place(hosts: list[str], host: str) -> Cluster | None:
    hosts = sorted(hosts)
    index = hosts.index(host)
    return one_per_host("SageMaker", len(hosts), index, hosts[0]) if len(hosts) > 1 else None


def _from_variables(environ: Mapping[str, str]) -> Cluster | None:
    try:
        return _place(json.loads(environ[HOSTS]), environ[HOST])
    except (ValueError, TypeError):
        raise UsageError(
            f"SageMaker's {HOSTS} is {environ[HOSTS]!r}, not a list with {environ[HOST]!r}",
            remedy=LEFT_OVER,
        ) from None


def _from_file(path: Path) -> Cluster | None:
    try:
        resources = json.loads(path.read_bytes())
        return _place(resources["hosts"], resources["current_host"])
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise UsageError(
            f"cannot read SageMaker's {path}: {error.strerror}",
            remedy="run as a user who may read it; outside SageMaker, use launch.scheduler=none",
        ) from None
    except (ValueError, TypeError, KeyError):
        raise UsageError(
            f"SageMaker's {path} does not list `hosts` with `current_host` among them",
            remedy=LEFT_OVER,
        ) from None


def detect(environ: Mapping[str, str]) -> Cluster | None:
    if HOSTS in environ and HOST in environ:
        return _from_variables(environ)
    return _from_file(Path(environ.get(_BASE_VARIABLE) or _BASE, _RESOURCES))
