"""Asynchronous Orbax checkpoints of any Workload.

Orbax writes and reads each step. Which steps exist, and which are removed, is decided by
`checkpoint_folder`: Orbax's own manager takes any folder with a numeric name for a step.

A save that finds no room, as one message.

Orbax logs such a fault from each of its threads, and every write that was under way then fails
again when it reports to an event loop that has gone: dozens of tracebacks for one full disk.
"""

import contextlib
import logging
import os
import re
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from filelock import BaseFileLock
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from jaxrig import migrations
from jaxrig.config.schema import Config
from jaxrig.migrations import Step
from jaxrig.rank.channel import Fatal
from jaxrig.train import checkpoint_folder, protocol
from jaxrig.train.checkpoint_folder import DATA, STATE
from jaxrig.train.inputs import Inputs, fix
from jaxrig.train.protocol import Workload, note
from jaxrig.util.errors import UsageError

_REASON = re.compile("No space left on device|Disk quota exceeded|File too large")


def reason(error: BaseException | None) -> str | None:
    """TensorStore gives the system's error only as text."""
    found = _REASON.search(str(error))
    return found[0] if found else None


def message(error: BaseException, step: int, folder: Path, whole: int) -> Fatal:
    kept = f"step {whole} is whole" if whole else "no step is saved"
    return Fatal(
        f"there is no room to save step {step} in {folder} ({reason(error)}); {kept}",
        remedy="free space for checkpoint.keep + 1 steps, lower checkpoint.keep, or move the "
        "folder to another disk; the same command then goes on",
    )


def _is_news(record: logging.LogRecord) -> bool:
    return not (_REASON.search(record.getMessage()) or reason((record.exc_info or [None] * 2)[1]))


def keep_quiet() -> None:
    logging.getLogger("absl").addFilter(_is_news)
    report = sys.unraisablehook

    def unless_an_echo(event: Any) -> None:
        if str(event.exc_value) != "Event loop is closed":
            report(event)

    sys.unraisablehook = unless_an_echo


_WORDS = {8: jnp.uint8, 16: jnp.uint16, 32: jnp.uint32, 64: jnp.uint32}  # by a number's bits


@dataclass(frozen=True)
class Audit:
    not_finite: frozenset[str]
    checksums: dict[str, int]


def _checksum(leaf: jax.Array) -> jax.Array:
    """The sum of its bits as integers. It wraps around, so every sharding gives the same."""
    real = jnp.issubdtype(leaf.dtype, jnp.floating) or jnp.issubdtype(leaf.dtype, jnp.integer)
    if not real:  # a random key, say
        return jnp.uint32(0)
    bits = (jnp.finfo if jnp.issubdtype(leaf.dtype, jnp.floating) else jnp.iinfo)(leaf.dtype).bits
    if bits not in _WORDS:
        return jnp.uint32(0)
    return jax.lax.bitcast_convert_type(leaf, _WORDS[bits]).sum(dtype=jnp.uint32)


def _is_not_finite(leaf: jax.Array) -> jax.Array:
    if not jnp.issubdtype(leaf.dtype, jnp.inexact):
        return jnp.uint32(0)
    return jnp.any(~jnp.isfinite(leaf)).astype(jnp.uint32)


def _table(leaves: list[jax.Array]) -> jax.Array:
    return jnp.array([[_is_not_finite(leaf), _checksum(leaf)] for leaf in leaves])


def audit(leaves: dict[str, Any]) -> Audit:
    """All ranks must call it, and all get the same answer."""
    meshes = [x.sharding.mesh for x in leaves.values() if isinstance(x.sharding, NamedSharding)]
    everywhere = NamedSharding(meshes[0], PartitionSpec()) if meshes else None
    table = jax.jit(_table, out_shardings=everywhere)(list(leaves.values()))
    rows = dict(zip(leaves, table.tolist(), strict=True))
    return Audit(
        not_finite=frozenset(name for name, (flag, _) in rows.items() if flag),
        checksums={name: checksum for name, (_, checksum) in rows.items()},
    )


_REASON_CHARACTERS = 200
_WAKE_SECONDS = 0.5


class _Damaged(Exception):
    """A step that cannot be loaded. All ranks raise it together."""


def _by_name(tree: Any) -> dict[str, Any]:
    """Leaves by their path, so that the format does not depend on the classes that hold them."""
    leaves = jax.tree.leaves_with_path(tree)
    return {
        jax.tree_util.keystr(path, simple=True, separator="-") or "state": x for path, x in leaves
    }


def _is_damage(error: Exception) -> bool:
    """A host that lacks memory or permission says nothing about the files."""
    host_faults = (MemoryError, PermissionError, jax.errors.JaxRuntimeError)
    # TensorStore gives its status code only as text.
    return not isinstance(error, host_faults) and "PERMISSION_DENIED" not in str(error)


def _set_aside(damaged: dict[Path, str]) -> None:
    for path, reason in damaged.items():
        moved = checkpoint_folder.set_aside(path)
        note(f"checkpoint {path} is damaged ({reason}); it is set aside as {moved.name}")


class Checkpoints:
    def __init__(self, config: Config, workload: Workload, inputs: Inputs | None = None) -> None:
        assert config.checkpoint.dir is not None
        self._inputs = inputs or fix(workload, config)
        self.config, self.workload = config, workload
        self.folder = Path(config.checkpoint.dir).expanduser().absolute()
        self.shapes = _by_name(self._saved_part(workload.state_shapes))
        self._leads = jax.process_index() == 0
        self._lock: BaseFileLock | None = None
        if self._leads:
            self._claim_folder()
        multihost_utils.sync_global_devices("checkpoint folder claimed")
        self._steps = checkpoint_folder.steps(self.folder)
        self.saved = max(self._steps, default=0)
        self._writer = ocp.AsyncCheckpointer(
            ocp.CompositeCheckpointHandler(), timeout_secs=config.checkpoint.timeout_seconds
        )
        keep_quiet()
        self._is_full = False
        self._background = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None
        self._infinite_by_design: frozenset[str] = frozenset()

    @cached_property
    def _settings(self) -> dict[str, Any]:
        sections = self.config.settings()
        return {
            f"{name}.{key}": value
            for name in ("data", "train")
            for key, value in sections[name].items()
        }

    def _saved_part(self, state: Any) -> Any:
        unsaved = getattr(self.workload, "unsaved_state", ())
        return {key: state[key] for key in state if key not in unsaved} if unsaved else state

    def _claim_folder(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock = checkpoint_folder.claim(self.folder)
        identity = checkpoint_folder.identity(self.config, protocol.sizing_of(self.workload))
        identity["state"] = {name: f"{x.dtype}{list(x.shape)}" for name, x in self.shapes.items()}
        checkpoint_folder.check_manifest(self.folder, identity)
        checkpoint_folder.write_identity(self.folder, identity)
        checkpoint_folder.remove_unfinished(self.folder)

    @cached_property
    def _source(self) -> str | None:
        """Written at the first save, so that a run which saves nothing changes nothing."""
        if not self._leads:
            return None
        return checkpoint_folder.keep_source(self.folder, self._inputs.files)

    def begin(self, state: Any) -> None:
        """Of a first state. A leaf that starts at infinity, as a best loss may, is meant so."""
        self._infinite_by_design = audit(_by_name(self._saved_part(state))).not_finite

    def _read(self, number: int, path: Path) -> tuple[dict[str, Any], Step]:
        """The leaves and the record of a step. The handlers wait for no other rank, so a rank
        whose share is damaged can tell the others afterwards."""
        reason = None
        try:
            record = ocp.JsonCheckpointHandler().restore(epath.Path(path / DATA))
            wanted = ocp.args.StandardRestore(self.shapes)
            leaves = ocp.StandardCheckpointHandler().restore(epath.Path(path / STATE), args=wanted)
        except Exception as error:
            if not _is_damage(error):
                raise
            reason = " ".join(f"{type(error).__name__}: {error}".split())[:_REASON_CHARACTERS]
        failed = np.flatnonzero(multihost_utils.process_allgather(np.array(reason is not None)))
        if failed.size:
            raise _Damaged(reason or f"rank {failed[0]} cannot read its share")
        found, step = audit(leaves), migrations.step(number, record)
        for name, checksum in step.checksums.items():
            if found.checksums[name] != checksum:
                raise _Damaged(f"{name} is not what was saved")
        self._infinite_by_design = found.not_finite
        return leaves, step

    def restore(self) -> Any:
        """The state of the newest step that loads, sharded for this run's mesh whatever wrote it.

        `saved` becomes that step. Newer ones are set aside, but only once an older one has loaded.
        """
        damaged: dict[Path, str] = {}
        for step, path in reversed(self._steps.items()):
            try:
                leaves, record = self._read(step, path)
            except _Damaged as damage:
                damaged[path] = str(damage)
                continue
            if self._leads:
                _set_aside(damaged)
            self.saved = step
            self._seek(record)
            structure = jax.tree.structure(self._saved_part(self.workload.state_shapes))
            return jax.tree.unflatten(structure, [leaves[name] for name in self.shapes])
        raise UsageError(
            f"every checkpoint in {self.folder} is damaged",
            newest=next(iter(damaged.values())),
            remedy="restore the folder from a backup, or set checkpoint.dir to another folder",
        )

    def _seek(self, record: Step) -> None:
        if not hasattr(self.workload, "seek"):
            return
        then, now = record.data_identity, self._inputs.data_identity
        changed = [
            f"{key} was {then[key]} and is {now[key]}"
            for key in now
            if then.get(key, now[key]) != now[key]
        ]
        if changed:
            note(f"since step {self.saved}, {'; '.join(changed)}: the data is read from its start")
        self.workload.seek(self.saved, 0 if changed else record.position)

    def save(self, step: int, state: Any) -> None:
        """Returns once the state is copied to the host; the writing goes on behind the steps."""
        if step > self.saved:
            with self._minding_room(step):
                self._save(step, state)

    def check(self) -> None:
        """Raise the fault of a save that has failed behind the steps."""
        if self._saving is not None and self._saving.done():
            self._wait()

    @contextlib.contextmanager
    def _minding_room(self, step: int) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            if not reason(error):
                raise
            self._is_full = True
            checkpoint_folder.remove_unfinished(self.folder)
            whole = max(checkpoint_folder.steps(self.folder), default=0)
            raise message(error, step, self.folder, whole) from None

    def _save(self, step: int, state: Any) -> None:
        leaves = _by_name(self._saved_part(state))
        found = audit(leaves)
        self._wait()
        if broken := found.not_finite - self._infinite_by_design:
            raise protocol.diverged(f"{min(broken)} is not finite after step {step}")
        record = {
            "position": self.workload.position(step)
            if hasattr(self.workload, "position")
            else None,
            "data_identity": self._inputs.data_identity,
            "inputs": self._inputs.record,
            "source": self._source,
            "settings": self._settings,
            "working_folder": os.getcwd(),
            "checksums": found.checksums,
        }
        items = {STATE: ocp.args.StandardSave(leaves), DATA: ocp.args.JsonSave(record)}
        path = self.folder / checkpoint_folder.name_for(self.folder, step)
        self._writer.save(path, args=ocp.args.Composite(**items))
        self._saving = self._background.submit(self._finish_save)
        self.saved = step

    def _finish_save(self) -> None:
        self._writer.wait_until_finished()
        if self._leads:
            checkpoint_folder.prune(self.folder, self.config.checkpoint.keep)

    def _wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving is None:
            return
        limit = self.config.checkpoint.timeout_seconds
        # A thread that never wakes looks stalled, and launch.stall_seconds would end the save.
        deadline = time.monotonic() + limit
        while not saving.done() and time.monotonic() < deadline:
            wait([saving], _WAKE_SECONDS)
        try:
            with self._minding_room(self.saved):
                saving.result()
        except TimeoutError as error:
            raise Fatal(
                f"saving step {self.saved} to {self.folder} took more than {limit} s",
                remedy="raise checkpoint.timeout_seconds, or set checkpoint.dir to a faster disk",
            ) from error

    def close(self) -> None:
        self._wait()
        if not self._is_full:  # it would wait for ranks that have not met the fault
            self._writer.close()
        if self._lock is not None:
            self._lock.release()
