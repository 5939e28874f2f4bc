"""Claims a run directory for an attempt, after checking that it holds the same experiment."""

import contextlib
import datetime
import importlib.metadata
import platform
import subprocess
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
from etils import epath

from distmeta.data.record import data_record
from distmeta.errors import InputError
from distmeta.experiment import MAY_CHANGE, digests, plain_repr
from distmeta.runtime import hosts
from distmeta.runtime.lock import locked
from distmeta.runtime.plan import Plan
from distmeta.runtime.storage import is_remote, read_lines, to_json, write_whole

_LIBRARIES = ("distmeta", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy")


class Recipe(NamedTuple):
    """The config that an experiment was built from. It is empty for one built in Python."""

    text: str
    bindings: dict[str, str]  # Those that must not change on resume, with their values.
    macros: dict[str, str]  # The name under which a user sets a binding, where there is one.


NO_RECIPE = Recipe("", {}, {})


def attempts(path: epath.Path) -> list[dict[str, Any]]:
    """The record of each launch. A directory with no trained checkpoint or result counts as new."""
    folder = path / "checkpoints"
    names = [checkpoint.name for checkpoint in folder.iterdir()] if folder.is_dir() else []
    saved = any(name != "0" and not name.endswith("-tmp") for name in names)
    return read_lines(path / "attempts.jsonl") if saved or (path / "result.json").exists() else []


def last_topology(path: epath.Path) -> dict[str, Any] | None:
    return next((attempt["topology"] for attempt in attempts(path)[-1:]), None)


def check_fits(path: epath.Path, plan: Plan, recipe: Recipe) -> None:
    """Refuses a directory that holds another experiment's work, or somebody else's files."""
    if not is_remote(path) and not next(p for p in (path, *path.parents) if p.exists()).is_dir():
        raise InputError(f"{path} cannot be a run directory, as a file is in the way.")
    if not read_lines(path / "attempts.jsonl"):
        ours = ("checkpoints", "config.gin", "data.json", "metrics.jsonl", "result.json")
        if foreign := [name for name in ours if (path / name).exists()]:
            raise InputError(
                f"{path} holds {foreign[0]} but no attempts.jsonl, so it is not a run directory. "
                "Use another --workdir."
            )
    if not (earlier := attempts(path)):
        return
    last, steps = earlier[-1], plan.experiment.steps
    changes = _changes(last, plan.experiment.settings(), recipe)
    if steps < last["steps"]:
        changes["STEPS (may only rise)"] = last["steps"], steps
    if changes:
        listing = "".join(f"\n  {name}: was {a}, now {b}" for name, (a, b) in changes.items())
        raise InputError(
            f"{path} holds a run with other settings. Restore them to resume it, or use another "
            f"--workdir.{listing}"
        )


@contextlib.contextmanager
def claimed(path: epath.Path, plan: Plan, recipe: Recipe) -> Iterator[None]:
    """Locks the directory, having checked that all hosts mean the same run in the same place."""
    _check_hosts_agree(plan, recipe)
    with contextlib.ExitStack() as stack:
        with hosts.together():
            if hosts.is_leader():
                check_fits(path, plan, recipe)
                try:
                    path.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(locked(path))
                except OSError as error:
                    raise InputError(f"Cannot write to {path}: {error}") from None
                check_fits(path, plan, recipe)  # Another job may have finished in between.
        if hosts.several():
            _check_shared(path)
        yield


def record_attempt(path: epath.Path, plan: Plan, recipe: Recipe, step: int) -> None:
    experiment = plan.experiment
    if not hosts.is_leader():
        return
    attempt = {
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "from_step": step,
        "steps": experiment.steps,
        "versions": {name: importlib.metadata.version(name) for name in _LIBRARIES},
        "python": platform.python_version(),
        "commit": _commit(),
        "topology": plan.topology,
        "data": {
            "name": experiment.data.name,
            "split": experiment.data.split_name,
            "digest": experiment.data.digest,
        },
        "settings": experiment.settings(),
        "bindings": recipe.bindings,
        "macros": recipe.macros,
    }
    record = data_record(experiment.data, next(iter(plan.examples.values())))
    record |= {**experiment.learner.record, "digests": digests(experiment.learner)}
    write_whole(path / "attempts.jsonl", "".join(map(to_json, [*attempts(path), attempt])))
    write_whole(path / "data.json", to_json(record))
    if recipe.text:
        write_whole(path / "config.gin", recipe.text)
    if step < experiment.steps:
        for outdated in ("result.json", "adaptation.png"):
            (path / outdated).unlink(missing_ok=True)


def _changes(
    before: Mapping[str, Mapping[str, str]], settings: Mapping[str, str], recipe: Recipe
) -> dict[str, tuple[Any, Any]]:
    """The old and new value of each setting that differs, under its gin name if it has one."""
    for old, new in ((before["bindings"], recipe.bindings), (before["settings"], settings)):
        # One that only one side has belongs to a part that was swapped, which is itself listed.
        if changed := [name for name in new if old.get(name, new[name]) != new[name]]:
            return {recipe.macros.get(name, name): (old[name], new[name]) for name in changed}
    return {}


def _check_hosts_agree(plan: Plan, recipe: Recipe) -> None:
    experiment = plan.experiment
    own = {name: plain_repr(getattr(experiment, name)) for name in sorted(MAY_CHANGE)}
    own |= experiment.settings()
    leader = hosts.exchange({"settings": own, "bindings": recipe.bindings})[0]
    with hosts.together():
        if changes := _changes(leader, own, recipe):
            listing = "".join(f"\n  {name}: {a} against {b}" for name, (a, b) in changes.items())
            raise InputError(
                f"Hosts 0 and {jax.process_index()} differ in their config or data:{listing}"
            )


def _check_shared(path: epath.Path) -> None:
    marker = path / f".marker-{hosts.exchange(uuid.uuid4().hex)[0]}"
    with hosts.together():
        if hosts.is_leader():
            write_whole(marker, "")
    seen = hosts.exchange(marker.exists())
    if hosts.is_leader():
        marker.unlink()
    if not all(seen):
        raise InputError(
            f"Host {seen.index(False)} does not see the run directory that host 0 writes. Give "
            "all hosts the same --workdir, on a shared disk or on gs://."
        )


def _commit() -> str | None:
    """The commit of distmeta's own checkout, if it runs from one."""
    root = Path(__file__).parents[2]
    if not (root / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with contextlib.suppress(FileNotFoundError):
        return (
            subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip() or None
        )
    return None
