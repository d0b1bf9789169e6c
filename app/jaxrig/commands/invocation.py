"""What the user asked for on the command line."""

from dataclasses import dataclass, field

from jaxrig.config.overrides import Overrides


@dataclass(frozen=True, kw_only=True)
class Invocation:
    command: str
    overrides: Overrides
    script: tuple[str, ...]
    json: bool
    export: bool
    path: str | None = None  # what `explain` reads
    multirun: bool = False
    show_config: bool = False  # --cfg job
    package: str | None = None  # the part of the config to show
    repeats: str | None = None  # the run folder whose config.yaml it was given
    texts: dict[str, str] = field(default_factory=dict)  # the prompts of `generate`, by their keys
