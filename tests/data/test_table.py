import dataclasses
import logging
import re

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import distmeta
from distmeta import InputError
from distmeta.core.addresses import grid
from distmeta.data.episodes.tasks import row_sampler
from distmeta.data.files.listing import File
from distmeta.data.files.spreadsheet import Sheet
from distmeta.data.tables import cells
from distmeta.data.tables.baselines import ridge_path
from tests import samples

ROWS = samples.table_rows()
CLEAN = "".join(",".join(row) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.getLogger("distmeta"), "propagate", True)

    def read(content, **options):
        path = tmp_path / "table [1].csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return distmeta.table(path, **{"task_column": "device", "target_column": "load"} | options)

    return read


def episodes(source, split="test", count=300):
    return source.sample(grid(0, split, np.zeros(1, int), np.arange(count)))


def with_cell(row, column, value):
    rows = [list(cells) for cells in ROWS]
    rows[row][column] = value
    return "".join(",".join(cells) + "\n" for cells in rows)


def with_thousands(row):
    return ",".join([*row[:4], f'"{float(row[4]):,}"' if row is not ROWS[0] else row[4]]) + "\n"


SAVED = {
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "title and blank rows": 'Loads,,,,\n"by\ndevice"\n\n' + CLEAN.replace("\nd7", "\n,,,,\n\nd7"),
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "spaces": CLEAN.replace(",", " , "),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "blank row after the header": CLEAN.replace("\n", "\n\n", 1),
    "row numbers": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
    "thousands": "".join(map(with_thousands, ROWS)),
    "times": CLEAN.replace("01-03", "01-03 00:00").replace("01-04", "01-04T01:00:00+01:00"),
    "negatives in brackets": re.sub(r",-([\d.]+)", r",(\1)", CLEAN),
    "upper case": CLEAN.replace("old", "OLD"),
    "header in upper case": CLEAN.replace("device,day,heat,age,load", "DEVICE,Day,heat,age,Load"),
    "names like patterns": CLEAN.replace("heat,age", "^da.*$,*"),
    "dates with slashes": CLEAN.replace("2030-01-", "2030/01/"),
    "dates without zeros": re.sub(r"2030-01-0?", "2030.1.", CLEAN),
    "month first": re.sub(r"2030-01-0?(\d+)", r"1/\1/2030", CLEAN),
    "day first": re.sub(r"2030-01-(\d+)", r"\1/01/2030", CLEAN),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_a_spreadsheet_saves_it_is_the_clean_one(form, read):
    assert read(SAVED[form]).digest == read(CLEAN).digest


def test_parquet_and_data_frames_are_the_same_table(read, tmp_path):
    frame = pl.read_csv(CLEAN.encode(), try_parse_dates=True)
    frame.write_parquet(tmp_path / "table.parquet")
    for data in (frame, tmp_path / "table.parquet"):
        assert distmeta.table(data, "device", "load").digest == read(CLEAN).digest


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN, {"target_column": "loads"}, "'heat', 'age', 'load'. Did you mean 'load'"),
        (CLEAN, {"task_column": None}, "TASK_COLUMN.*has 'device', 'day'"),
        (CLEAN, {"drop_columns": ["cold"]}, "no column 'cold'"),
        (CLEAN, {"shots": 30}, "Lower SHOTS"),
        (CLEAN, {"task_column": "age"}, "only 2 values"),
        (CLEAN, {"drop_columns": ["day", "heat", "age"]}, "no column to use"),
        (with_cell(40, 2, "warm"), {}, "Row 41 .* 'warm' for 'heat'"),
        (with_cell(40, 2, "inf"), {}, "Row 41 .* finite"),
        (with_cell(400, 3, "old, worn"), {}, "6 cells in line 401"),
        (with_cell(40, 1, "2030-13-01"), {}, "Row 41 .* not a time"),
        (with_cell(40, 1, ""), {"time_column": "day"}, "no 'day': 41"),
        (with_cell(40, 3, '"old').replace("\nd5,", '"\nd5,', 1), {}, "quote in row 41"),
        (with_cell(40, 3, '2" pipe'), {}, "quote in line 41"),
        ("," + CLEAN.replace("\nd", "\n0,d"), {"task_column": None, "target_column": None}, "heat"),
        (CLEAN.replace("\n", " kg\n"), {"target_column": "load kg"}, "without units"),
        (CLEAN.replace("2030-01-", "5 Jan 20"), {}, "YYYY"),
        (
            re.sub(r"2030-01-\d(\d)", r"1/\1/2030", CLEAN).replace("/0/", "/2/"),
            {},
            "month comes first",
        ),
        (with_cell(40, 4, "-9999"), {}, "Row 41 .* marks a missing"),
        (with_cell(0, 2, "age"), {}, "two columns called 'age'"),
        (with_cell(40, 3, '"old'), {}, "quote that is not closed"),
        (
            CLEAN.replace("2030-01-", "1/").replace(",0.", "/30,0.").replace(",-", "/30,-"),
            {},
            "YYYY",
        ),
        (with_cell(40, 3, "älter").encode("cp1252"), {}, "not UTF-8"),
        (CLEAN.encode("utf-16"), {}, "not UTF-8"),
        (b"PK\3\4 and so on", {}, "workbook"),
        ("", {}, "is empty"),
        (CLEAN.splitlines()[0], {}, "No row"),
        ("device;x;load\n" + "a;1,234;1\n" * 20 + "b;2;1\nc;2;1\n" * 20, {}, "DECIMAL"),
        ("device,load," + ",".join(map("c{}".format, range(20_000))), {}, "limit is 20,000"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 60 else "",
)
def test_a_faulty_table_gets_a_message_that_names_the_cause(content, options, message, read):
    with pytest.raises(InputError, match=message):
        read(content, **options)


@given(st.lists(st.integers(-(10**9), 10**9), min_size=1, max_size=5), st.sampled_from(". ,'"))
@settings(max_examples=40)
def test_numbers_read_alike_in_every_locale(cents, thousands):
    mark = "." if thousands in ",'" else ","
    texts = [f"{n / 100:_.2f}".replace(".", mark).replace("_", thousands) for n in cents]
    sheet = Sheet("t", pl.DataFrame({"x": [*texts, "n/a", None]}), np.arange(len(texts) + 2), ";")
    found = cells.values(sheet, "x", cells.kind_of(sheet, "x"), cells.decimal_mark(sheet, "x"))
    np.testing.assert_array_equal(found, [*np.divide(cents, 100), np.nan, np.nan])


def test_only_columns_of_numbers_show_the_decimal_mark(read):
    text = "device;version;x;load\n" + "".join(f"{i % 3};2.3;{i};1,{100 + i}\n" for i in range(60))
    with pytest.raises(InputError, match="decimals or thousands"):
        read(text, text_columns=["version"])
    assert read(text, decimal=",").format.target.mean == pytest.approx(1.13, abs=0.01)
    queries = (
        pl.read_csv(CLEAN.encode())[:1, :4]
        .with_columns(heat=pl.lit("1,234"))
        .write_csv(separator=";")
    )
    with pytest.raises(InputError, match="decimals or thousands"):
        next(read(CLEAN).format.queries(File(("q.csv",), (0,), queries.encode)))


def test_classes_and_tasks_may_be_written_as_pandas_and_r_do(read):
    rows = "".join(f"{i % 4},{i},{i % 3 % 2}.0\n" for i in range(80))
    source = read(f"device,x,load\n{rows}NA,1,1.0\n1,1,NA\n")
    assert source.format.target.categories == ["0", "1"]
    assert sorted(sum(source.members.values(), [])) == list("0123")  # noqa: RUF017


def test_scaling_knows_only_the_training_tasks(read):
    source = read(CLEAN)
    training = [row for row in ROWS if row[0] in source.members["train"]]
    heat = source.format.features[1]
    assert heat.mean == pytest.approx(np.mean([float(row[2]) for row in training]))
    rows = [r if r in (ROWS[0], *training) else [*r[:2], "1e6", "odd", "-1e6"] for r in ROWS]
    changed = read("\n".join(map(",".join, rows)))
    assert changed.format == source.format
    assert np.abs(episodes(changed).query_x).max() < 25


def test_tasks_are_held_out_whole_and_targets_return_to_their_units(read):
    source, owner = read(CLEAN), {row[4]: row[0] for row in ROWS}
    for split in ("train", "val", "test"):
        tasks = episodes(source, split)
        loads = tasks.units[:, :1] + tasks.units[:, 1:].astype(float) * tasks.query_y
        owners = [{owner[str(round(load, 2))] for load in row} for row in loads.tolist()]
        # Two devices may have a load in common.
        assert set().union(*(o for o in owners if len(o) == 1)) == set(source.members[split])


def test_gaps_become_inputs_and_what_is_left_out_is_named(read, caplog):
    train = read(CLEAN).members["train"][0]
    row = next(i for i, cells in enumerate(ROWS) if cells[0] == train and len(cells[0]) > 1)
    assert read(with_cell(row, 2, "#N/A")).format.features[1].has_gaps
    read(with_cell(9, 4, "") + "Total,,,,1\n,,1,old,2\n")
    for part in ("no 'load': 10", "Total (1)", f"no 'device': {len(ROWS) + 2}"):
        assert part in caplog.text


@pytest.mark.parametrize("timed", [False, True])
@given(sizes=st.lists(st.integers(4, 12), min_size=1, max_size=4))
@settings(max_examples=20)
def test_support_and_queries_are_apart_and_in_order_of_time(timed, sizes):
    rng = np.random.default_rng(0)
    task_of, times = rng.permutation(np.arange(len(sizes)).repeat(sizes)), rng.random(sum(sizes))
    sample = row_sampler(task_of, {"test": np.arange(len(sizes))}, times if timed else None)
    rows = sample(grid(0, "test", np.zeros(1, int), np.arange(200)), 3, 5)
    assert set(rows.ravel()) == set(range(sum(sizes)))
    for support, query in zip(rows[:, :3], rows[:, 3:], strict=True):
        (task,) = set(task_of[[*support, *query]])
        assert len({*support, *query}) == min(8, sizes[task]) == 3 + len(set(query))
        assert not timed or times[support].max() < times[query].min()


@pytest.mark.parametrize("shape", [(4, 9), (9, 4)])
def test_ridge_solves_the_normal_equations(shape):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=shape), rng.normal(size=(shape[0], 2))
    ones = np.c_[x, np.ones(len(x))]
    weights = np.linalg.solve(ones.T @ ones + np.diag([0.3 * len(x)] * shape[1] + [0]), ones.T @ y)
    np.testing.assert_allclose(ridge_path(x, y)(0.3)(x), ones @ weights, atol=1e-10)


@pytest.mark.slow
def test_a_trained_model_beats_the_baselines_in_the_targets_units(read, tmp_path):
    def mae(outputs, y):
        return abs(outputs.ravel() - y)

    source = read(CLEAN, shots=5)
    network = distmeta.Network(distmeta.TableNet(1, 8), task_offset=True, metrics=[mae])
    optimizer = distmeta.outer_optimizer(rate=3e-3)
    experiment = distmeta.Experiment(
        distmeta.r2d2(network, shared_targets=True), source, optimizer, 300, 4, eval_episodes=300
    )
    result = distmeta.meta_train(experiment, tmp_path / "run").result
    tasks, baselines = episodes(source), result["baselines"]
    errors = (tasks.query_y - tasks.support_y.mean(1, keepdims=True)) * source.format.target.scale
    assert baselines["support_mean"]["mse"]["mean"] == pytest.approx(np.mean(errors**2), rel=1e-5)
    mse, mae = (result["metrics"][name]["mean"] for name in ("mse", "mae"))
    assert 1 < mae**2 < mse < min(scores["mse"]["mean"] for scores in baselines.values()) / 2

    # Another table is scaled as in training, and may not test on tasks that were trained on.
    shifted = [[f"new {r[0]}", *r[1:2], str(float(r[2]) * 2), *r[3:]] for r in ROWS[1:]]
    other = read("\n".join(map(",".join, [ROWS[0], *shifted])), shots=5)
    scores = distmeta.evaluate(dataclasses.replace(experiment, data=other), tmp_path / "run").result
    assert scores["metrics"]["mse"]["mean"] > 1.5 * mse
    with pytest.raises(InputError, match="has trained or validated on"):
        distmeta.evaluate(
            dataclasses.replace(experiment, data=read(CLEAN, seed=1)), tmp_path / "run"
        )


def days_of(source):
    tasks = episodes(source)
    return tasks.support_x[..., 0], tasks.query_x[..., 0]


def test_a_dated_table_is_forecast_unless_that_is_turned_off(read):
    for content in (CLEAN, with_cell(40, 1, "")):
        support, query = days_of(read(content))
        assert (support.max(1) < query.min(1)).all()
    assert read(CLEAN, drop_columns=["day"]).record["forecast"] == "day"
    support, query = days_of(read(CLEAN, time_column=False))
    assert (support.max(1) > query.min(1)).mean() > 0.9


def test_of_several_dates_the_user_must_choose_but_a_birthday_is_no_choice(read):
    def with_column(cell):
        return "\n".join(",".join([*r, "other" if r is ROWS[0] else cell(r)]) for r in ROWS)

    assert (
        read(with_column(lambda row: f"19{50 + int(row[0][1:])}-01-01")).record["forecast"] == "day"
    )
    with pytest.raises(InputError, match=r"dates in 'day', 'other'.*TIME_COLUMN"):
        read(with_column(lambda row: row[1]))
    assert read(with_column(lambda row: row[1]), time_column="other").record["forecast"] == "other"
    with pytest.raises(InputError, match=r"YYYY.*TIME_COLUMN=False"):
        read(CLEAN.replace("2030-01-", "5 Jan 20"), drop_columns=["day"])


def test_a_task_is_one_however_it_is_typed_and_two_are_never_one(read):
    def tasks(*names):
        rows = [f'"{name}",{i},{i * j}' for j, name in enumerate(names, 1) for i in range(12)]
        return sorted(sum(read("\n".join(["device,x,load", *rows])).members.values(), []))  # noqa: RUF017

    assert tasks("1", "2", "1,000", "2.000", "3.0") == ["1", "1000", "2", "2.000", "3"]
    assert tasks("Pump A", "pump  a", "b", "B", "007", "7") == ["007", "B", "Pump A"]


def test_a_task_that_is_a_copy_is_left_out(read):
    copies = "".join(line.replace("d", "copy ", 1) + "\n" for line in CLEAN.splitlines()[1:])
    source = read(CLEAN + copies)
    loads = [{*episodes(source, part, 3000).support_y.flat} for part in ("train", "test")]
    assert len(loads[0] & loads[1]) < 3  # Two devices may have a load in common.


@pytest.mark.parametrize("separator", [",", "|", ";"])
def test_the_decimal_mark_of_training_holds_in_prediction(separator, read):
    def german(count):
        rows = [[str(i % 5), str(i), f'"{i + 1},250"'] for i in range(count)]
        return "\n".join(separator.join(row) for row in [["device", "x", "load"], *rows])

    format = read(german(99), decimal=",").format
    assert format.support(File(("s.csv",), (0,), german(2).encode)).targets.tolist() == [1.25, 2.25]
    if separator != ",":
        with pytest.raises(InputError, match="decimals or thousands"):
            read(german(99))


@pytest.mark.parametrize(
    ("rows", "column", "cell", "message"),
    [
        ([4], 4, "-999", "Row 5 .* -999 for 'load'"),
        ([4], 4, "0", "Row 5 .* 20 deviations"),
        ([4], 2, "9999", "Row 5 .* 9999 for 'heat'"),
        (slice(1, None), 2, "", "'heat' .* empty in every row"),
        (slice(1, None), 3, "", "'age' .* empty in every row"),
    ],
)
def test_cells_that_would_quietly_spoil_an_answer_are_refused(
    rows, column, cell, message, read, tmp_path
):
    support = np.array(ROWS[:9], object)
    support[rows, column] = cell
    with pytest.raises(InputError, match=message):
        read(CLEAN).format.support(samples.write_rows(tmp_path / "support.csv", support))


@pytest.mark.parametrize("form", ["2030-01-{:02}", "203001{:02}", "2030-{:02}"])
def test_no_query_has_the_date_of_a_support_row(form, read):
    rows = [
        f"{t},{form.format(day)},{day},{t * i + day}"
        for t in range(5)
        for day in range(1, 13)
        for i in range(5)
    ]
    source = read("\n".join(["device,when,day,load", *rows]), drop_columns=["when"])
    support, query = days_of(source)
    assert (support.max(1) < query.min(1)).all()
