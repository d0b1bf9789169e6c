"""List a saved program's kernels by estimated time: `python -m jaxrig.plan.kernels arm-0.hlo`."""

import argparse
import re
from pathlib import Path

from jaxrig.hardware import catalog
from jaxrig.plan import estimate, hlo, operations
from jaxrig.plan.rates import Rates
from jaxrig.report import plan, views
from jaxrig.util import units
from jaxrig.util.errors import UsageError


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m jaxrig.plan.kernels", description=__doc__)
    parser.add_argument("program", type=Path, help="an arm's .hlo file, from a plan's folder")
    parser.add_argument("--gpu", default="h100", help="as in target.gpu")
    parser.add_argument("--per-host", type=int, default=8, help="as in target.per_host")
    parser.add_argument("--top", type=int, default=40, help="how many rows")
    arguments = parser.parse_args()
    try:
        text = arguments.program.read_text()
        module = hlo.parse(text)
        gpu = catalog.lookup(arguments.gpu)
    except UsageError as error:
        parser.error(str(error))
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {arguments.program}: {error}")
    partitions = re.search(r"num_partitions=(\d+)", text)
    schedule = operations.schedule(module, int(partitions[1]) if partitions else 1)
    rows = estimate.kernel_times(schedule, Rates(gpu, arguments.per_host))
    views.table(plan.KERNEL_HEADER, map(plan.kernel_row, rows[: arguments.top]))
    times = estimate.estimate(schedule, gpu, arguments.per_host)
    print(f"Estimated for {gpu.name}: {plan.step_range(times)}; {plan.time_parts(times)}")
    print(f"{units.seconds(times['slowed_seconds'])} of it is kernels slowed by collectives.")


if __name__ == "__main__":
    main()
