"""Reconcile what a script has written to os.environ with the launcher's settings.

The tips page itself assigns to os.environ["XLA_FLAGS"], which would erase the launcher's flags.
But XLA reads them only once, when the backend starts. So os.environ stays Python's own, and
whatever the script has left there by then is merged with what the rank was started with.
"""

import os
from collections.abc import MutableMapping
from typing import Any

from jaxrig.rank import channel
from jaxrig.rank.spec import RankSpec
from jaxrig.util.errors import warn

_SCRIPT = "the script"
GPUS = "CUDA_VISIBLE_DEVICES"
FRACTIONS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")  # new and old spelling


class Watched:
    """A rank's environment. A script's values rank above the user's, and below ++ overrides."""

    spec: RankSpec
    origins: dict[str, str]  # of each XLA flag
    frozen = False

    def __init__(self, spec: RankSpec) -> None:
        self.spec, self.origins = spec, dict(spec.origins)
        self._started_with = dict(os.environ)
        self._default_flags = ""
        self._final_flags = ""
        self._told: set[str] = set()

    def setdefault(self, key: str, value: str) -> str:
        """Python's own, but a default would be lost for what the launcher always sets."""
        if key == GPUS and self._has_our_gpus():
            os.environ[key] = value
        result = MutableMapping.setdefault(os.environ, key, value)
        if key == "XLA_FLAGS" and isinstance(value, str):
            self._default_flags = self._default_flags or value
        return result

    def before_import(self) -> None:
        """JAX is about to read its JAX_* variables."""
        self._restore_fixed()
        self._check_variables("JAX_")

    def _restore_fixed(self) -> None:
        for name in self.spec.pinned:
            if name in self._started_with and self._restore(name):
                self._tell(f"the script changes {name}, but ++env.{name} wins")
        if self._shares_gpus() and self._restore(GPUS):
            self._tell(f"the script's {GPUS} is not used: each rank has a GPU of its own already")

    def freeze(self) -> None:
        """XLA is about to read its flags and variables."""
        self._restore_fixed()
        self._keep_one_fraction()
        self._check_variables("XLA_", "NCCL_", "CUDA_DEVICE_", "TF_FORCE_")
        self._keep_nccl_safe()
        os.environ["XLA_FLAGS"] = self._final_flags = self._merged_flags()
        self.frozen = True
        channel.emit("flags", XLA_FLAGS=self._final_flags, origins=self.origins)

    def look(self) -> None:
        """Warn of changes that neither of the above will see. The heartbeat calls this."""
        flags = os.environ.get("XLA_FLAGS", "")
        if self.frozen and not set(flags.split()) <= set(self._final_flags.split()):
            self._tell("the script sets XLA_FLAGS after JAX has started, which has no effect")

    def at_end(self) -> None:
        self.look()
        if not self.frozen and self._shares_gpus() and self._has_changed(GPUS):
            self._tell(f"the script sets {GPUS}, so several ranks may have used one GPU")

    def _tell(self, text: str) -> None:
        if self.spec.rank == 0 and text not in self._told:
            self._told.add(text)
            warn(text)

    def _shares_gpus(self) -> bool:
        """Whether a script that picks a card would pick it for other ranks too."""
        return self.spec.platform == "gpu" and self.spec.local_processes > 1

    def _has_our_gpus(self) -> bool:
        """Whether the list of GPUs is one that `python` would not have had."""
        if not self.spec.as_under_python or GPUS in self.spec.users_own:
            return False
        return GPUS in self._started_with and not self._has_changed(GPUS)

    def _has_changed(self, name: str) -> bool:
        return name in self._started_with and os.environ.get(name) != self._started_with[name]

    def _restore(self, name: str) -> bool:
        changed = self._has_changed(name)
        if changed:
            os.environ[name] = self._started_with[name]
        return changed

    def _keep_one_fraction(self) -> None:
        """JAX raises when both spellings are set. One is the launcher's, and one the script's."""
        if not all(name in os.environ for name in FRACTIONS):
            return
        new, old = FRACTIONS
        ours, scripts = (old, new) if old in self._started_with else (new, old)
        if new in self.spec.pinned:
            self._tell(f"the script sets {scripts}, but ++env.{new} wins")
            os.environ[scripts] = self._started_with[ours]
        del os.environ[ours]

    def _check_variables(self, *prefixes: str) -> None:
        """As the user's were checked: PREALLOCATE=FALSE, for one, would be read as true."""
        values = {name: v for name, v in os.environ.items() if name.startswith(prefixes)}
        values.pop("XLA_FLAGS", None)
        changed = [name for name in values if values[name] != self._started_with.get(name)]
        if not changed:
            return
        from jaxrig.config import secrets
        from jaxrig.flags import variables
        from jaxrig.flags.check import Setting

        new, old = FRACTIONS
        spelling = {name: new if name == old else name for name in values}
        names = {*changed, variables.UNIFIED_MEMORY} & values.keys()
        shown = {name: secrets.hide(name, values[name]) for name in names}
        checked, notes = variables.check({spelling[n]: Setting(shown[n], _SCRIPT) for n in names})
        for name in names:
            if (meant := checked[spelling[name]].value or "") != shown[name]:
                os.environ[name] = meant
        for note in notes:
            self._tell(note)

    def _keep_nccl_safe(self) -> None:
        """A preset forces LL128 on NVLink, which the script may since have turned off."""
        from jaxrig.hardware import nccl

        name = nccl.PROTOCOLS
        if name in (*self.spec.users_own, *self.spec.pinned) or self._has_changed(name):
            return
        forced = name in self._started_with and nccl.forces_ll128(os.environ)
        if forced and (setting := nccl.peer_to_peer_off(os.environ, os.environ)):
            self._tell(f"the script sets {setting}, so {name} is unset: LL128 is not safe there")
            del os.environ[name]

    def _merged_flags(self) -> str:
        ours, now = self._started_with.get("XLA_FLAGS", ""), os.environ.get("XLA_FLAGS", "")
        if now == ours and not self._default_flags:
            return ours
        from jaxrig.flags.parse import parse, render

        if ours and not now.strip():
            self._tell("the script removes XLA_FLAGS, but the launcher's stay; use xla=none")
        flags = {name: value or "" for name, value in parse(ours, _SCRIPT).flags.items()}
        self._apply(flags, self._default_flags, keep=self.spec.users_own)
        self._apply(flags, now.removeprefix(ours), keep=())
        return render(flags)

    def _apply(self, flags: dict[str, str], text: str, keep: tuple[str, ...]) -> None:
        """Check the script's flags as the user's were checked, and put them into `flags`."""
        from jaxrig.flags.environment import Layer, merge

        own = merge([Layer(_SCRIPT, env={"XLA_FLAGS": text})])
        for note in own.notes:
            self._tell(note)
        for name, value in own.flag_values.items():
            if flags.get(name) == value or name in keep:
                continue
            if name in self.spec.pinned:
                self._tell(f"the script sets {name}={value}, but ++xla.flags.{name} wins")
                continue
            if name in flags:
                origin = self.origins.get(name, "the launcher")
                self._tell(f"the script's {name}={value} replaces {flags[name]} from {origin}")
            flags[name], self.origins[name] = value, _SCRIPT


def watch(spec: RankSpec) -> Watched:
    watched = Watched(spec)
    pythons = os._Environ.setdefault

    def setdefault(self: Any, key: Any, value: Any) -> Any:
        return watched.setdefault(key, value) if self is os.environ else pythons(self, key, value)

    os._Environ.setdefault = setdefault  # type: ignore[method-assign]
    return watched
