"""`jaxrig.plan`."""

from jaxrig.config.schema import Config
from jaxrig.hardware.catalog import GpuModel
from jaxrig.hardware.inventory import Shape
from jaxrig.job.describe import workload_sizing
from jaxrig.plan.operations import Kernel, Start
from jaxrig.plan.rates import Rates

NAMES = {
    "compiler": {"layer_parameters": f"{__name__}:layer_parameters"},
    "estimate": {
        name: f"{__name__}:{name}"
        for name in (
            *("MATMUL_EFFICIENCY", "ATTENTION_EFFICIENCY", "MEMORY_EFFICIENCY", "LINK_EFFICIENCY"),
            *("KERNEL_SECONDS", "COLLECTIVE_SECONDS", "HOP_SECONDS"),
            *("kernel_seconds", "collective_seconds"),
        )
    },
}
# The first estimator's constants. Today's are in jaxrig.plan.rates.
MATMUL_EFFICIENCY, ATTENTION_EFFICIENCY, MEMORY_EFFICIENCY, LINK_EFFICIENCY = 0.75, 0.55, 0.85, 0.8
KERNEL_SECONDS, COLLECTIVE_SECONDS, HOP_SECONDS = 3e-6, 10e-6, 1e-6


def kernel_seconds(kernel: Kernel, gpu: GpuModel) -> float:
    return Rates(gpu, per_host=1).kernel_seconds(kernel)


def collective_seconds(start: Start, gpu: GpuModel, per_host: int) -> float:
    return Rates(gpu, per_host).collective_seconds(start)


def layer_parameters(config: Config, shape: Shape) -> int | None:
    return workload_sizing(config).layer_parameters(config)
