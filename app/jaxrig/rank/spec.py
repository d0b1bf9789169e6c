"""What a rank is told. This is all that it has to import before a user's script."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxrig.config.schema import Config
    from jaxrig.rewrite.settings import Settings


@dataclass(frozen=True, kw_only=True)
class RankSpec:
    rank: int
    processes: int
    platform: str  # cpu or gpu
    local_devices: tuple[int, ...]
    devices: int  # of the whole job
    coordinator: tuple[str, int]
    bind: str  # where rank 0 listens
    own_address: str  # where other CPU ranks reach this one
    cpus: tuple[int, ...]
    join_seconds: float
    run_dir: str
    task: str  # "module:function", called with this spec; empty for a script
    script: tuple[str, ...]
    config: "Config | None"  # for a task
    origins: dict[str, str]  # of each XLA flag
    pinned: dict[str, str]  # flags and variables from ++ overrides, which a script cannot change
    local_processes: int = 1  # on this host
    users_own: tuple[str, ...] = ()  # flags and variables from the user's own environment
    compare_cache_keys: bool = False  # several ranks use the compile cache
    preemption_on_request: bool = False  # a script may ask JAX whether SIGTERM has come
    profile: bool = False  # trace a script's steps; a task reads its config
    rewrite: "Settings | None" = None
    automatic: bool = False  # launch.mode was jaxrig's choice

    @property
    def as_under_python(self) -> bool:
        """Whether this is a script's only process, which may pick its GPUs itself."""
        return self.automatic and self.processes == 1 and not self.task
