"""`jaxrig.flags`."""

from typing import Any

from jaxrig.config.schema import Config
from jaxrig.flags.layers import rule_facts
from jaxrig.hardware.inventory import Shape
from jaxrig.job.describe import describe

NAMES = {
    "environment": {"BAKED_PREFIX": "jaxrig.config.baked:BAKED_PREFIX"},
    "installed": {"jaxlib_version": "jaxrig.versions:jaxlib_version"},
    "layers": {"facts": f"{__name__}:facts"},
}


def facts(config: Config, shape: Shape, script: bool) -> dict[str, Any]:
    return rule_facts(config, shape, describe(config, (), script))
