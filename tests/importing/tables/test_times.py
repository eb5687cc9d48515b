import datetime as dt
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from halograph.base.errors import HalographError
from halograph.importing.tables.dtypes import plain_type
from halograph.importing.tables.table import Table
from halograph.importing.tables.times import (
    find_time_column,
    format_time,
    parse_time,
    times_to_arrow,
)
from halograph.store.sets import ALWAYS


def read(*batches, **told):
    tables, line = [], 2
    for values in batches:
        column = plain_type(pa.chunked_array([pa.array(values)]))
        tables.append(
            Table(Path("t.csv"), pa.table({"at": column}), range(line, line + len(values)))
        )
        line += len(values)
    found = find_time_column(tables, "at", **told)
    return found.kind, np.concatenate([found.read(table) for table in tables]).tolist()


def microseconds(text):
    return pd.Timestamp(text).as_unit("us").asm8.astype(np.int64).item()


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("2024-01-31", "2024-01-31"),
        ("1950-05-13T04:30:00.123456", "1950-05-13 04:30:00.123456"),
        ("2024-01-31T10:00:00Z", "2024-01-31 10:00"),
        ("2024-01-31 10:00:00+05:30", "2024-01-31 04:30"),
        ("2024-01-31 10:00:00.25 -0800", "2024-01-31 18:00:00.25"),
        ("2024-01-31 10:00:00 UTC", "2024-01-31 10:00"),
        ("1/31/2024 1:05 PM EST", "2024-01-31 18:05"),
        ("2024-07-01 10:00:00CEST", "2024-07-01 08:00"),
        ("01.02.2024", "2024-02-01"),
        ("31/01/2024 23:59", "2024-01-31 23:59"),
        ("Wed, 31 Jan 2024 10:00:00 GMT", "2024-01-31 10:00"),
        ("January 31, 2024", "2024-01-31"),
        ("20240131", "2024-01-31"),
        (20240131, "2024-01-31"),
        (dt.date(2024, 1, 31), "2024-01-31"),
        (pd.Timestamp("2024-01-31 10:00", tz="Europe/Paris"), "2024-01-31 09:00"),
    ],
)
def test_dates(written, meant):
    assert read([written]) == ("date", [microseconds(meant)])


def test_numbers_are_exact():
    assert read(["1700000000123456789", "-3"]) == ("integer", [1700000000123456789, -3])
    assert read([1700000000123456789]) == ("integer", [1700000000123456789])
    assert read([2.0, 1.7e15]) == ("integer", [2, 1_700_000_000_000_000])
    assert read(["1"], ["1289241911.72836"]) == ("decimal", [10**6, 1289241911728360])
    assert read([3], kind="decimal") == ("decimal", [3 * 10**6])
    assert read([20240131], told="number") == ("integer", [20240131])


def test_a_later_batch_shows_the_order():
    meant = [microseconds("2024-01-02"), microseconds("2024-01-13")]
    assert read(["01/02/2024"], ["01/13/2024"]) == ("date", meant)
    assert read(["2024-01-02"], ["01/13/2024"]) == ("date", meant)
    assert read(["01/02/2024"], told="date:mdy") == ("date", meant[:1])


@pytest.mark.parametrize(
    ("values", "told", "message"),
    [
        (["01/01/2024", "01/02/2024"], {}, "line 3, column 'at': '01/02/2024' may start with"),
        (["2024-01-31", ""], {}, "line 3, column 'at': the time is missing"),
        (["2024-01-31", "NaT"], {}, "line 3, column 'at': the time is missing"),
        ([1.0, float("nan")], {}, "line 3, column 'at': the time is missing"),
        ([dt.datetime(2024, 1, 1), None], {}, "line 3, column 'at': the time is missing"),
        (["2024-01-31", "soon"], {}, "line 3, column 'at': 'soon' is not a time"),
        (["2024-01-31", "2024-02-30"], {}, "line 3, column 'at': '2024-02-30' is not a time"),
        (["2024-01-31", "0000-00-00"], {}, "line 3, column 'at': '0000-00-00' is not a time"),
        (["2024-01-31 10:00 CST"], {}, "line 2, .* is not a time"),
        (["10:30"], {}, "line 2, .* is not a time"),
        ([True], {}, "line 2, .* is not a time"),
        ([[1]], {}, "line 2, .* is not a time"),
        ([1.5], {"kind": "integer"}, "line 2, .* Write a whole number"),
        ([17], {"kind": "date"}, "holds numbers, but the graph's times are dates"),
    ],
)
def test_refusals(values, told, message):
    with pytest.raises(HalographError, match=message):
        read(values, **told)


@pytest.mark.parametrize("kind", ["date", "integer", "decimal"])
def test_a_formatted_time_is_read_back(kind):
    rng = np.random.default_rng(0)
    times = rng.integers(-(10**15), 4 * 10**15, 20) // 10 ** (steps := rng.integers(0, 9, 20))
    for time in [0, *(times * 10**steps).tolist()]:
        assert parse_time(format_time(time, kind), kind, "--at") == time


def test_times_of_options():
    assert parse_time("2005", "date", "--at") == microseconds("2005-01-01")
    assert format_time(parse_time("13/01/2005", "date", "--at"), "date") == "2005-01-13"
    for text, kind in [("01/02/2005", "date"), ("", "date"), ("2005-01-01", "integer")]:
        with pytest.raises(HalographError, match=f"--at '{text}'"):
            parse_time(text, kind, "--at")
    assert times_to_arrow(np.array([1_500_000, ALWAYS]), "decimal").to_pylist() == [1.5, None]
    assert times_to_arrow(np.array([0]), "date").to_pylist() == [dt.datetime(1970, 1, 1)]
