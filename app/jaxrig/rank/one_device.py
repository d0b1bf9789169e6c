"""Warn of a script whose step uses one device, in a job that has several."""

from jaxrig.errors import warn
from jaxrig.rank.spec import RankSpec
from jaxrig.rewrite import dispatch


def warn_at_first_step(spec: RankSpec) -> dispatch.Undo:
    def tell(name: str, devices: int) -> None:
        if devices > 1:
            return
        outcome = "the others are idle"
        if spec.processes > 1:
            outcome = f"each of the {spec.processes} ranks trains a copy of its own"
        warn(
            f"{name} runs on 1 of the job's {spec.devices} devices, so {outcome}. Split its batch "
            "over a host's devices with rewrite=data_parallel, use one device with "
            "launch.processes=1, or shard it in the script"
        )

    return dispatch.watch_first_step(tell)
