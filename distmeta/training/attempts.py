"""Claims a run directory for an attempt, after checking that it holds the same experiment."""

import contextlib
import datetime
import importlib.metadata
import platform
import shlex
import subprocess
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
from etils import epath

from distmeta.core.errors import InputError
from distmeta.core.experiment import MAY_CHANGE, digests, plain_repr
from distmeta.data.episodes import leaks
from distmeta.data.record import data_record
from distmeta.runtime import hosts
from distmeta.runtime.plan import Plan
from distmeta.storage import lengths
from distmeta.storage.files import appears, is_remote, read_lines, to_json, write_whole
from distmeta.storage.lock import locked
from distmeta.storage.run_directory import CODE, WARM_WEIGHTS, Recipe, attempts, saved_step

_LIBRARIES = ("distmeta", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy")
_NFS_SECONDS = 70  # By default it may remember for 60 that a name was missing.

_OURS = (
    "checkpoints", "config.gin", "data.json", "metrics.jsonl", "result.json", "adaptation.png",
    "attempts.jsonl", "warm_start.json", CODE, WARM_WEIGHTS,
)  # fmt: skip


def check_fits(path: epath.Path, plan: Plan, recipe: Recipe) -> None:
    """Refuses a directory that holds another experiment's work, or somebody else's files."""
    if not is_remote(path) and not next(p for p in (path, *path.parents) if p.exists()).is_dir():
        raise InputError(f"{path} cannot be a run directory, as a file is in the way.")
    is_known = any("from_step" in line for line in read_lines(path / "attempts.jsonl"))
    if not is_known and (foreign := [name for name in _OURS if (path / name).exists()]):
        raise InputError(
            f"{path} holds {foreign[0]} but no record of a launch, so it is not a run directory. "
            "Use another --workdir."
        )
    if not (earlier := attempts(path)):
        return
    if changes := _changes(earlier[-1], plan.experiment.settings(), recipe):
        raise changed(path, "settings", changes)
    check_length(plan.experiment.steps, saved_step(path))


def check_length(steps: int, saved: int) -> None:
    if steps < saved:
        raise InputError(f"STEPS is {steps}, but the run is at step {saved} already.")


def changed(path: epath.Path, what: str, changes: Mapping[str, tuple[Any, Any]]) -> InputError:
    listing = "".join(f"\n  {name}: was {a}, now {b}" for name, (a, b) in changes.items())
    return InputError(
        f"{path} holds a run with other {what}. Undo the change to resume it. Or use another "
        "--workdir, and to go on there from this run's last step add --continue-from "
        f"{shlex.quote(str(path))} (in Python, `continue_from`).{listing}"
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


def describe_attempt(plan: Plan, recipe: Recipe, step: int) -> dict[str, Any]:
    experiment = plan.experiment
    return {
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "from_step": step,
        "steps": experiment.steps,
        "schedule_steps": recipe.phases[0][1] if recipe.phases else experiment.steps,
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


def record_attempt(
    path: epath.Path, plan: Plan, recipe: Recipe, attempt: dict[str, Any], used: leaks.Used
) -> None:
    """`used` is what the weights have met before this attempt."""
    if not hosts.is_leader():
        return
    experiment, earlier = plan.experiment, attempts(path)
    learner, task = experiment.learner, next(iter(plan.examples.values()))
    record = {**data_record(experiment.data, task), **learner.prediction.record}
    record |= {"kind": learner.prediction.kind, "digests": digests(learner)}
    record["used"] = leaks.union(used, leaks.used_in(experiment.data))
    write_whole(path / "attempts.jsonl", "".join(map(to_json, [*earlier, attempt])))
    write_whole(path / "data.json", to_json(record))
    if not earlier:  # They are those of a launch that saved nothing.
        for name in ("config.gin", CODE):
            (path / name).unlink(missing_ok=True)
    if code := recipe.code():
        if earlier and (path / CODE).exists() and (old := (path / CODE).read_bytes()) != code:
            write_whole(path / f"code-of-launch-{len(earlier)}.zip", old)
        write_whole(path / CODE, code)
    if recipe.text:
        phases = [*lengths.taken(earlier, attempt["from_step"]), *recipe.phases]
        phases = lengths.shortened(phases, experiment.steps)
        note = (
            f"\n# Until each step, the schedules had another length.\n{lengths.MACRO} = {phases}\n"
        )
        note *= bool(phases)
        if origin := (first := [*earlier, attempt][0]).get("continued_from"):
            note += (
                f"\n# To repeat this run, continue from step {first['from_step']} of {origin!r}.\n"
            )
        write_whole(path / "config.gin", recipe.text + note)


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
    name, leaders_path = hosts.exchange([uuid.uuid4().hex, str(path)])[0]
    marker = path / f".marker-{name}"
    with hosts.together():
        if hosts.is_leader():
            write_whole(marker, "")
    seen = hosts.exchange(appears(marker, _NFS_SECONDS if str(path) == leaders_path else 0))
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
