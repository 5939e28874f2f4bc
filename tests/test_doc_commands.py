"""Every shell command in the docs: run on small data, or against stand-ins if it needs a cloud."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests import samples
from tests.samples import overrides
from tests.shrinking import shrinking
from tools.clusters import stand_in
from tools.clusters.local_cloud import local_cloud

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# These install packages or run for hours, so they are only asked whether they take the arguments.
TOOLS = {"tools/benchmark.sh": "tools.benchmark.__main__", ".venv/bin/python": "tools.reproduce"}
# CI runs the first, which runs the second. The third is the shell's.
ELSEWHERE = ("tools/test.sh", "tools/setup.sh", "source")


def commands(page):
    text = PAGES[page].read_text()
    lines = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).replace("\\\n", "")
    split = (shlex.split(line, comments=True) for line in lines.splitlines())
    return [words[words[0].startswith("EXTRAS=") :] for words in split if words]


def write_users_files(request):
    """The files that the docs take for granted, in the current directory."""
    here = Path.cwd()
    for name, kind in {
        "photos": "folder",
        "my-graph": "graph",
        "tensorflow_datasets": "tfds",
    }.items():
        (here / name).symlink_to(request.getfixturevalue(f"{kind}_path"))
    shutil.copy(request.getfixturevalue("matrix_path"), "matrix.npy")
    for name, number in (("known", 0), ("unknown", 1)):
        samples.write_folder(here / name, [20, 21], [number])
    for name in ("loads", "known", "unknown"):
        samples.write_rows(here / f"{name}.csv", samples.table_rows())
    for name in ("eeg", "bands", "known", "unknown"):
        np.savez(name, **dict(zip("xy", samples.waves(range(1, 9), 10), strict=True)))


def shrunk(words, request):
    """The arguments of a `distmeta` command, with what makes it short and keeps it offline."""
    words = [word.replace("~/", "").replace("cifar100", "things") for word in words]
    words = [word.replace("block_11", "block_1") for word in words]  # The tiny DINOv2 has two.
    if "data/meta_dataset_sizes.gin" in words:
        words += overrides(MIN_WAYS=2)
    if words[0] in ("train", "plan") and not words[1].endswith(".gin"):
        return words + shrinking(words[1], request, not {"--data", "data/glyphs.gin"} & {*words})
    if "data/mnist.gin" in words:
        return [*words, "--data", samples.write_mnist(Path(), 480, 80)]
    return words


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_the_commands_of_a_page_run_in_order(page, command, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    write_users_files(request)
    if page == "representations":
        Path("known.csv").write_text("1,1\n2,0\n")
    if page == "recipes":
        assert command(*shrunk(commands("README")[3][1:], request))[0] == 0
    for program, *words in commands(page):
        if program == "distmeta":
            monkeypatch.setenv("JAX_PLATFORMS", os.environ["JAX_PLATFORMS"])  # `plan` changes it.
            status, _, errors = command(*shrunk(words, request))
            assert status == 0, (words, errors)
        elif program in TOOLS:
            script = (
                f"import sys, {TOOLS[program]} as tool; tool.make_parser().parse_args(sys.argv[1:])"
            )
            arguments = [word for word in words if not word.endswith(".py")]
            subprocess.run([sys.executable, "-c", script, *arguments], cwd=ROOT, check=True)
        elif program not in ELSEWHERE:
            launch(program, words, command, request)


def launch(program, words, command, request):
    if program == "launch/local.sh":
        short = overrides(STEPS=2, EVAL_EPISODES=2)
        subprocess.run([sys.executable, ROOT / "launch/local.py", *words, *short], check=True)
        assert samples.result_of(Path("runs/sinusoid_maml"))["step"] == 2
        return
    if program == "launch/tpu.sh":
        request.getfixturevalue("store")
        words = [word.replace("my-bucket", "runs") for word in words]
        arguments = [sys.executable, "-m", "launch.tpu", words[0], "--dry-run", *words[1:]]
        if "--" in words:
            arguments += shrinking(words[words.index("--") + 1], request)
            arguments += words[-2:]  # Its own TASKS must fill the chips.
        with local_cloud(cloud := Path(".cloud").absolute(), []) as (service, _):
            own = {"PYTHONPATH": str(ROOT), "PATH": f"{cloud}/bin:{os.environ['PATH']}"}
            options = {"env": os.environ | own | {"CLOUD": str(cloud)}, "text": True}
            service.fate = lambda: [("WAITING_FOR_RESOURCES", 0)]
            output = subprocess.check_output(map(str, arguments), **options)
            assert "my-pod" in output
            # The service knows which chips a zone has.
            for line in re.findall(r"(?m)^gcloud (.* create .*) --metadata\S*(.*)", output):
                assert stand_in.gcloud(service, shlex.split("".join(line))).errors == ""
        return
    # The scheduler's own options cannot be checked here, but the job can.
    starts = {"sbatch": lambda: ["train", *words[4:]], "xpk": lambda: shlex.split(words[-1])[1:]}
    job = [*starts[program](), "--workdir", "unused", "--dry-run"]
    assert command(*shrunk(job, request))[0] == 0
