"""`jaxrig env`: what a run would use, and where each value came from."""

import shlex

from jaxrig.commands.invocation import Invocation
from jaxrig.config import secrets
from jaxrig.config.overrides import single
from jaxrig.flags.parse import word
from jaxrig.job import record
from jaxrig.job.prepare import prepare
from jaxrig.job.resolve import Job
from jaxrig.job.site import announce, survey
from jaxrig.util import paths
from jaxrig.util.errors import say, tell, warn


def _listing(job: Job) -> str:
    environment = job.environment
    flags = [(word(name, s.value), s.origin) for name, s in environment.flags.items()]
    variables = [(f"{name}={s.value}", s.origin) for name, s in environment.variables.items()]
    width = min(max(len(text) for text, _ in flags + variables), 64)
    lines = [f"GPU {gpu.index}: {gpu.name}, {gpu.generation}, {gpu.uuid}" for gpu in job.gpus]
    if choices := job.description.choices:
        lines.append("  ".join(f"{key}={value}" for key, value in choices.items()))
    for title, rows in (("XLA_FLAGS", flags), ("Variables", variables)):
        lines.append(f"\n{title}" if rows else f"\n{title}: none")
        lines += [f"  {text:<{width}}  {origin}" for text, origin in rows]
    return "\n".join(lines)


def main(invocation: Invocation) -> int:
    overrides = single(invocation.overrides)
    site = survey(overrides)
    announce(site, say if invocation.json or invocation.export else tell)
    job = prepare(site, overrides, invocation.script)
    for note in job.environment.notes:
        warn(note)
    if invocation.json:
        unknown = site.gpus_absent and job.config.launch.processes is None
        print(paths.to_json(record.settings(job) | ({"processes": None} if unknown else {})))
    elif invocation.export:
        for name, value in job.environment.values().items():
            if not secrets.is_hidden(value):
                print(f"export {name}={shlex.quote(value)}")
            elif secrets.reveal(name, value) != site.environ.get(name):
                warn(f"{name} is a secret, and is not printed: export it yourself")
    else:
        tell(record.headline(site, job), _listing(job))
    return 0
