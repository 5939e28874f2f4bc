import html.parser
import json

import numpy as np
import pytest
from scipy import stats

from distmeta.report.runs import pooled
from tests import samples


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.rows, self.addresses = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.rows += [[]] * (tag == "tr")
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        if self.rows and text.strip():
            self.rows[-1].append(text.strip())


@pytest.mark.slow
def test_seeds_are_pooled_beside_baselines_and_names_stay_text(command, table_path, tmp_path):
    shared = {"TASK_COLUMN": "device", "TARGET_COLUMN": "load", "STEPS": 2, "EVAL_EPISODES": 8}
    runs = {"a": {}, "<script>b": {"SEED": 1}, "other": {"DROP_COLUMNS": ["day"]}}
    for name, own in runs.items():
        options = "--data", table_path, "--workdir", tmp_path / name
        assert command("train", "table_anil", *samples.overrides(**shared, **own), *options)[0] == 0
    (tmp_path / "other/result.json").unlink()
    out = tmp_path / "report.html"
    assert command("report", *(tmp_path / name for name in runs), "--out", out)[0] == 0

    page = Page(out.read_text("utf-8"))
    rows = {row[0]: row[1:] for row in reversed(page.rows)}
    assert ("script" in page.tags, "<script>b" in rows) == (False, True)
    assert len(page.addresses) == 6
    assert all(address.startswith("data:") for address in page.addresses)
    results = [json.loads((tmp_path / name / "result.json").read_text()) for name in list(runs)[:2]]
    for row, scores in (
        ("Mean of 2 seeds", [result["metrics"] for result in results]),
        ("baseline: ridge", [results[0]["baselines"]["ridge"]]),
    ):
        shown = float(rows[row][0].partition(" ±")[0].replace(",", ""))
        assert shown == pytest.approx(np.mean([x["mse"]["mean"] for x in scores]), rel=0.03)
    assert (rows["other"][0], rows["DROP_COLUMNS"]) == ("not finished", ["[]", "['day']"])
    assert command("report", tmp_path / "none", "--out", out)[0] == 2


def test_the_pooled_interval_is_students():
    means = [0.5, 0.7, 0.65]
    low, high = stats.ttest_1samp(means, 0).confidence_interval()
    point = pooled([{"mean": mean, "ci95": 0.1} for mean in means])
    assert point == pytest.approx({"mean": np.mean(means), "ci95": np.hypot((high - low) / 2, 0.1)})
