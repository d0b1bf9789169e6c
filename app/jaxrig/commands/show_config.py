"""`--cfg job`: the composed config, before any `auto` of the layout or the model is settled."""

import os
from typing import Any

import yaml

from jaxrig.commands.invocation import Invocation
from jaxrig.config.arms import Arm
from jaxrig.config.compose import compose
from jaxrig.config.overrides import single, value_of
from jaxrig.config.schema import Config
from jaxrig.job.site import survey
from jaxrig.util.errors import UsageError, closest


def _composed(invocation: Invocation) -> Config:
    overrides, command = single(invocation.overrides), invocation.command
    if command == "plan" or (command == "tune" and value_of(overrides, "target.gpu")):
        from jaxrig.plan import planner

        target = planner.job_of(Arm("", overrides), os.environ)
        return compose(overrides, target.config.gpu.name, target.shape.memory_bytes)
    return survey(overrides).config


def main(invocation: Invocation) -> int:
    shown: Any = _composed(invocation).settings()
    for key in invocation.package.split(".") if invocation.package else []:
        if not isinstance(shown, dict) or key not in shown:
            raise UsageError(
                f"there is no config key {invocation.package}",
                closest=closest(key, shown if isinstance(shown, dict) else ()),
                remedy="leave --package out to see them all",
            )
        shown = shown[key]
    print(yaml.safe_dump(shown, sort_keys=False).removesuffix("...\n"), end="")
    return 0
