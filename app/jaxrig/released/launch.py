"""`jaxrig.launch`, which held the cluster, the job and the rank too."""

from collections.abc import Mapping

from jaxrig.config.overrides import Overrides
from jaxrig.config.schema import Config
from jaxrig.flags.environment import Environment
from jaxrig.hardware.inventory import Shape
from jaxrig.job.describe import describe
from jaxrig.job.settle import settle

MODULES = {
    "agreement": "jaxrig.cluster.agreement",
    "channel": "jaxrig.rank.channel",
    "cluster": "jaxrig.cluster.launchers",
    "jax_hooks": "jaxrig.rank.jax_hooks",
    "job": "jaxrig.job.prepare",
    "openmpi": "jaxrig.cluster.openmpi",
    "peers": "jaxrig.cluster.peers",
    "placement": "jaxrig.cluster.placement",
    "rank": "jaxrig.rank.main",
    "record": "jaxrig.job.record",
    "rendezvous": "jaxrig.cluster.rendezvous",
    "script": "jaxrig.rank.script",
    "script_environ": "jaxrig.rank.script_environ",
    "site": "jaxrig.job.site",
    "slurm": "jaxrig.cluster.slurm",
    "spec": "jaxrig.rank.spec",
}
NAMES = {
    "agreement": {
        "fingerprint": "jaxrig.job.fingerprint:fingerprint",
        "versions": "jaxrig.versions:versions",
    },
    "cluster": {"detect": "jaxrig.cluster.detect:detect"},
    "failure": {"last_error": "jaxrig.errors:last_error", "of_signal": "jaxrig.errors:of_signal"},
    "job": {
        "rank_environ": "jaxrig.job.ranks:rank_environ",
        "rank_specs": "jaxrig.job.ranks:rank_specs",
        "settings": f"{__name__}:settings",
    },
}


def settings(
    config: Config, shape: Shape, overrides: Overrides, script: bool, environ: Mapping[str, str]
) -> tuple[Config, Environment]:
    return settle(config, shape, describe(config, overrides, script), environ)
