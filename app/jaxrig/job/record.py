"""What a result says of its own set-up."""

import socket
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from jaxrig.config import layout, secrets
from jaxrig.job import files
from jaxrig.job.resolve import Job
from jaxrig.job.site import Site
from jaxrig.util import paths
from jaxrig.util.versions import versions


def hardware(site: Site, job: Job) -> dict[str, Any]:
    return {
        "platform": job.platform,
        "gpu": job.shape.gpu_name,
        "generation": job.config.gpu.name,
        "driver": site.inventory.driver,
        "hosts": job.shape.hosts,
        "devices": job.shape.devices,
        "nvlink": job.shape.nvlink,
        "hostname": socket.gethostname(),
    }


def settings(job: Job) -> dict[str, Any]:
    """The body of `jaxrig env --json`."""
    own = [job.gpus[i] for devices in job.placement.devices for i in devices] if job.gpus else []
    return {
        "gpus": [
            {
                "index": gpu.index,
                "name": gpu.name,
                "uuid": gpu.uuid,
                "generation": gpu.generation,
                "memory_bytes": gpu.memory_bytes,
            }
            for gpu in own
        ],
        "generation": job.config.gpu.name,
        "processes": len(job.placement.devices),
        "precision": job.config.precision.matmuls,
        "env": job.environment.values(),
        "origins": job.environment.origins(),
    }


def headline(site: Site, job: Job) -> str:
    shape, config = job.shape, job.config
    where = f"{shape.devices} x {shape.gpu_name or f'{config.gpu.name} (assumed)'}"
    if job.platform == "cpu":
        where = f"CPU (no GPU in use), {shape.devices} device{'s' * (shape.devices > 1)}"
    where += f" on {shape.hosts} hosts" if shape.hosts > 1 else ""
    if job.script:
        what = f"{' '.join(secrets.masked_words(job.script))} ({job.choice.why})"
    else:
        what = f"{job.description.name} {job.description.size}".strip()
        what += f", {config.precision.matmuls}, {layout.describe(config.parallel)}"
    processes = job.placement.processes
    return f"{where}, {processes} process{'es' * (processes > 1)}: {what}"


def write_setup(site: Site, job: Job, run_dir: Path) -> None:
    """Also removes the results of an earlier run in this folder."""
    files.check(run_dir, trains=not job.script)
    script = {"script": secrets.masked_words(job.script)} if job.script else {}
    values = job.config.settings()
    if job.choice.automatic:  # or a repeat would take jaxrig's choice for its user's wish
        values["launch"]["mode"] = "auto"
    if job.script:  # its number of devices may change with that choice
        values["parallel"] = asdict(site.config.parallel)
    config = yaml.safe_dump(values | script, sort_keys=False)
    paths.write_text(files.path_for(run_dir, "config.yaml"), config)
    environment = settings(job) | {"hardware": hardware(site, job)}
    paths.write_json(files.path_for(run_dir, "environment.json"), environment)
    paths.write_json(files.path_for(run_dir, "versions.json"), versions())
    for name in ("summary.json", "rewrites.json"):
        while earlier := files.find(run_dir, name):
            earlier.unlink()
