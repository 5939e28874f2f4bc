"""The reproduction tool, on a recipe that takes seconds."""

import subprocess
import sys

import pytest

from tests import samples
from tools import reproduce

pytestmark = pytest.mark.slow


def test_a_run_fills_its_own_row_and_leaves_the_rest_of_the_page(tmp_path):
    page, kept = tmp_path / "page.md", "| `omniglot_maml` | Protocol | 1% | 2 s | CPU |"
    page.write_text(f"Before.\n\n{reproduce.HEADER}{kept} | |\n\nAfter.\n")
    options = "--runs", tmp_path, "--page", page
    subprocess.run([sys.executable, reproduce.__file__, "sinusoid_finetune", *options], check=True)

    before, table, after = page.read_text("utf-8").split("\n\n")
    rows = {line.split("`")[1]: line for line in table.splitlines()[2:]}
    assert (before, list(rows), after) == (
        "Before.",
        ["omniglot_maml", "sinusoid_finetune"],
        "After.\n",
    )
    mse = samples.result_of(tmp_path / "sinusoid_finetune")["metrics"]["mse"]
    assert (
        f"| 5 points, step 10 | MSE {mse['mean']:.3f} ± {mse['ci95']:.3f} |"
        in rows["sinusoid_finetune"]
    )
    assert rows["sinusoid_finetune"].endswith(" x CPU core | 2.19 | Finn et al. 2017 |")
    assert rows["omniglot_maml"].startswith(kept)
