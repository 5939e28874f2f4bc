"""A run's checkpoints: the latest few and the best on validation.

The leader writes them and every host reads them. All hosts call these methods together.
"""

import contextlib
import itertools
import logging
import math
import shutil
from collections.abc import Callable, Mapping

import numpy as np
from etils import epath

from distmeta.core.errors import DistmetaError
from distmeta.runtime import hosts
from distmeta.storage import checkpoint_format
from distmeta.storage.checkpoint_format import Damaged, Saved
from distmeta.storage.files import files_below, is_remote, write_whole

log = logging.getLogger(__name__)

_BLOCK = 4096  # The least that a file takes on a disk.


class Checkpoints:
    """A run's folder of checkpoints. With `keep=None` it is only read."""

    def __init__(self, run_directory: epath.Path, keep: int | None = None):
        self._folder = run_directory / "checkpoints"
        self._keep = keep
        self._writes = keep is not None and hosts.is_leader()
        self._pending: tuple[int, Callable[[], None]] | None = None

    def latest(self) -> tuple[int, Saved] | None:
        """The step and content of the newest checkpoint that is intact."""
        return self._first_intact(self._steps()[::-1] if hosts.is_leader() else [])

    def best(self) -> tuple[int, Saved] | None:
        """The intact checkpoint that validated best. Unscored ones come last, newest first."""
        return self._first_intact(_ranked(self._scores()) if hosts.is_leader() else [])

    def save(self, step: int, saved: Saved) -> None:
        """Starts to write a checkpoint in the background."""
        self.wait()
        with hosts.together():
            for name, array in saved.arrays.items():
                if not np.isfinite(array).all():
                    raise DistmetaError(
                        f"At step {step}, {name} is not finite, so the state was not saved. "
                        "Earlier checkpoints are unharmed."
                    )
            if self._writes:
                self._folder.mkdir(exist_ok=True)
                self._check_room(step, saved)
                self._pending = step, checkpoint_format.write_async(self._path(step), saved)

    def rank(self, step: int, score: float, signature: list[float] | None = None) -> None:
        """Records the validation score of a saved step. A non-finite one is never the best."""
        with hosts.together():
            self._finish_writing()
            if self._writes and math.isfinite(score):
                checkpoint_format.write_score(self._path(step), score, signature)

    def outdated(self, scores: Mapping[int, float]) -> list[tuple[int, float]]:
        """Those of the steps and scores that differ from a kept checkpoint's own."""
        kept = self._scores() if self._writes else {}
        return [(step, x) for step, x in scores.items() if kept.get(step) not in (None, x)]

    def signature(self, step: int) -> list[float] | None:
        with contextlib.suppress(Damaged):
            return checkpoint_format.read_score(self._path(step)).get("signature")
        return None

    def wait(self) -> None:
        """Returns once the last checkpoint is whole, and only then removes the outdated ones."""
        with hosts.together():
            self._finish_writing()
            if self._writes and self._keep:
                scores = self._scores()
                unknown = [step for step, score in scores.items() if score is None]
                kept = {*list(scores)[-self._keep :], *_ranked(scores)[:1], *unknown}
                for step in scores.keys() - kept:
                    self._remove(step)

    def close(self) -> None:
        """Lets a write finish when the run ends in an error. This involves no other host."""
        with contextlib.suppress(DistmetaError):
            self._finish_writing()

    def clear_unfinished(self) -> None:
        """Removes what a killed job was in the middle of writing or removing.

        Step 0 goes too. It is only the seed's initial state, and must not tie the directory to a
        config that was stopped at once for a mistake.
        """
        if self._writes and self._folder.exists():
            whole = set(map(str, self._steps())) - {"0"}
            for path in self._folder.iterdir():
                if path.name.endswith("-tmp") or (path.name.isdigit() and path.name not in whole):
                    path.rmtree()

    def _check_room(self, step: int, saved: Saved) -> None:
        """Orbax reports a full disk with a traceback for each array."""
        if is_remote(self._folder):
            return
        needed = sum(x.nbytes + _BLOCK for x in saved.arrays.values()) + 16 * _BLOCK
        if (disk := shutil.disk_usage(self._folder)).total and disk.free < needed:
            raise DistmetaError(
                f"Could not save step {step} in {self._folder}, as the disk is full: it needs "
                f"{needed / 1e6:,.2f} MB. Make room, and run the same command to resume."
            )

    def _finish_writing(self) -> None:
        if self._pending is not None:
            (step, finish), self._pending = self._pending, None
            try:
                finish()
            except Exception as error:  # TensorStore reports a full disk as a ValueError.
                raise DistmetaError(
                    f"Could not save step {step} in {self._folder}: {str(error)[:300]}\n"
                    "Earlier checkpoints are unharmed. Is the disk full?"
                ) from error

    def _first_intact(self, candidates: list[int]) -> tuple[int, Saved] | None:
        for step in hosts.exchange(candidates)[0]:
            problem = None
            with hosts.together():
                try:
                    saved = checkpoint_format.read(self._path(step))
                except Damaged as error:
                    problem = str(error)
            problems = hosts.exchange(problem)
            if not any(problems):
                return step, saved
            if not all(problems):
                raise DistmetaError(
                    f"Only some hosts can read {self._path(step)}. Check the storage."
                )
            log.warning("Checkpoint %s is damaged: %s. Passing over it.", self._path(step), problem)
            with hosts.together():
                if self._writes:
                    self._set_aside(step)
        return None

    def _set_aside(self, step: int) -> None:
        """Under another name it is never removed, and its step can be saved again."""
        names = (self._folder / f"{step}.damaged-{n}" for n in itertools.count(1))
        path, target = self._path(step), next(name for name in names if not name.exists())
        if is_remote(path):  # Objects cannot be renamed all at once.
            for file in files_below(path):
                write_whole(target / file.relative_to(path), file.read_bytes())
            self._remove(step)
        else:
            path.rename(target)

    def _remove(self, step: int) -> None:
        # It must stop counting as a checkpoint before it starts to fall apart.
        path = self._path(step)
        if is_remote(path):
            (path / _COMMITTED).unlink()
        else:
            path = path.rename(self._folder / f"{step}.removing-tmp")
        path.rmtree()

    def _path(self, step: int) -> epath.Path:
        return self._folder / str(step)

    def _steps(self) -> list[int]:
        paths = self._folder.iterdir() if self._folder.exists() else []
        numbered = [path for path in paths if path.name.isdigit()]
        return sorted(
            int(p.name) for p in numbered if not is_remote(p) or (p / _COMMITTED).exists()
        )

    def _scores(self) -> dict[int, float | None]:
        """Each step's score: minus infinity if it was never validated, and None if damaged."""
        scores: dict[int, float | None] = {}
        for step in self._steps():
            try:
                scores[step] = checkpoint_format.read_score(self._path(step)).get(
                    "score", -math.inf
                )
            except Damaged as error:
                log.warning("Keeping %s, but it cannot be ranked: %s.", self._path(step), error)
                scores[step] = None
        return scores


def _ranked(scores: dict[int, float | None]) -> list[int]:
    ranks = [(-math.inf if score is None else score, step) for step, score in scores.items()]
    return [step for _, step in sorted(ranks, reverse=True)]


# On a disk Orbax commits a checkpoint by renaming it. In an object store it writes this file last.
_COMMITTED = "commit_success.txt"
