"""Calls the `gcloud` command, and tells the failures that may pass from those that will not."""

import os
import re
import shlex
import subprocess
from collections.abc import Callable, Sequence
from typing import NamedTuple

from distmeta.core.errors import DistmetaError, InputError

_TIMEOUT_SECONDS = 600  # Less than an idle pod waits.
_LASTING = re.compile(
    r"NOT_FOUND|INVALID_ARGUMENT|PERMISSION_DENIED|UNAUTHENTICATED|gcloud auth login|"
    r"requires the installation of components"
)


class Answer(NamedTuple):
    status: int
    output: str
    errors: str


Gcloud = Callable[[Sequence[str]], Answer]  # From the words after `gcloud`.


class GcloudError(DistmetaError):
    def __init__(self, verb: str, answer: Answer):
        super().__init__(f"gcloud {verb} failed:\n{answer.errors[-2000:].rstrip()}")
        # Status 2 is for arguments that gcloud does not know.
        self.will_last = answer.status == 2 or bool(_LASTING.search(answer.errors))


def run(words: Sequence[str]) -> Answer:
    answer = once(words, dict(os.environ))
    if "not present in the SSH agent" in answer.errors:
        # With no agent to ask, scp goes on, and reads the key from its file as ssh does.
        return once(words, {name: x for name, x in os.environ.items() if name != "SSH_AUTH_SOCK"})
    return answer


def show(words: Sequence[str]) -> Answer:
    """Prints the command in place of running it."""
    print(shlex.join(["gcloud", *words]))
    return Answer(0, "", "")


def once(words: Sequence[str], environment: dict[str, str]) -> Answer:
    try:
        finished = subprocess.run(
            ["gcloud", *words],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=environment,
            timeout=_TIMEOUT_SECONDS,
        )
    except FileNotFoundError:
        raise InputError("gcloud is not on the PATH. Install the Google Cloud CLI.") from None
    except subprocess.TimeoutExpired as late:  # Some workers may have answered.
        return Answer(1, _text(late.stdout), f"{_text(late.stderr)}\nIt did not return in time.")
    return Answer(finished.returncode, _text(finished.stdout), _text(finished.stderr))


def _text(output: bytes | None) -> str:
    return (output or b"").decode(errors="replace")
