"""Each node column is read as its owner means it."""

import datetime as dt
import json
import zlib

import numpy as np
import pyarrow as pa
import pytest
from scipy import stats
from store.contents import node_values

from halograph import HalographError
from halograph.importing.columns import sample
from halograph.importing.columns.encodings import Gaps, from_json
from halograph.importing.readers import unpacking

EDGES = "source,target\n0,1\n"
N = 240
NAN = float("nan")


def as_text(columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    return "".join("\t".join("" if v is None else str(v) for v in row) + "\n" for row in rows)


either = pytest.mark.parametrize("written", [dict, as_text])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def read(load):
    """Import columns beside an id. Gives each feature column's block of x, and the graph."""

    def read(columns, written=as_text, **options):
        columns = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in columns.items()}
        ids = [*range(len(next(iter(columns.values()))))]
        graph = load(EDGES, written({"id": ids} | columns), **{"scale": None} | options)
        widths = graph._store.origin["feature_columns"]
        x = np.array(node_values(graph, "x")) if widths else np.empty((0, 0))
        blocks = np.hsplit(x, np.cumsum([*widths.values()], dtype=int))
        return dict(zip(widths, blocks, strict=False)), graph

    return read


def one_hot(values):
    return np.array(values)[:, None] == np.unique(values)


@either
def test_numbers_are_standardised_in_64_bits_and_a_gap_is_flagged(read, written, rng):
    year, time = rng.integers(1990, 2025, N), 1.7e9 + rng.random(N)
    x, _ = read({"year": year, "time": time, "age": [None, *year[1:].tolist()]}, written)
    np.testing.assert_allclose(x["year"][:, 0], stats.zscore(year), atol=1e-6)
    np.testing.assert_allclose(x["time"][:, 0], stats.zscore(time), atol=1e-5)
    np.testing.assert_allclose(x["age"][:, 0], [0, *stats.zscore(year[1:])], atol=1e-6)
    assert x["age"][:, 1].tolist() == [1] + [0] * (N - 1)


def test_a_heavy_tail_is_tamed_and_keeps_its_order(read, rng):
    wealth = rng.lognormal(8, 3, N)
    tamed = read({"wealth": wealth})[0]["wealth"][:, 0]
    assert stats.spearmanr(wealth, tamed).statistic > 0.9999
    assert stats.iqr(stats.zscore(wealth)) < 0.05 < 0.5 < stats.iqr(tamed)
    np.testing.assert_allclose([tamed.mean(), tamed.std()], [0, 1], atol=1e-5)


@either
def test_vectors_flags_and_sparse_counts_keep_their_shape(read, written, rng):
    kept = {
        "vector": rng.normal(3, 2, (N, 3)).astype(np.float32),
        "flag": rng.integers(2, size=N),
        "hits": rng.poisson(0.3, N),
    }
    spent = np.where(rng.random(N) < 0.2, rng.lognormal(9, 1, N), 0)
    packed = np.c_[rng.integers(1990, 2025, N), rng.normal(5e4, 1e4, N)]
    x, _ = read(kept | {"spent": spent, "packed": packed}, written)
    for name, values in kept.items():
        np.testing.assert_array_equal(x[name], values.reshape(N, -1))
    assert ((x["spent"][:, 0] == 0) == (spent == 0)).all()
    assert x["spent"].max() < 5
    np.testing.assert_allclose(x["packed"], stats.zscore(packed), atol=1e-5)


def test_scale_takes_all_or_none(read, rng):
    columns = {"v": rng.normal(3, 2, (N, 2)), "year": rng.integers(1990, 2025, N)}
    np.testing.assert_allclose(read(columns, scale=True)[0]["v"], stats.zscore(columns["v"]), 1e-4)
    assert read(columns, scale=False)[0]["year"][:, 0].tolist() == columns["year"].tolist()


@either
def test_no_copy_of_the_id_or_of_a_class_is_a_feature(read, written, rng):
    y, noise = rng.integers(3, size=N), rng.normal(size=N)
    leaks = {
        "seq": np.arange(N) + 1001,
        "userid": rng.permutation(N),
        "code_of_y": (y * 7 + 2) % 5,
        "is_second": 1 * (y == 1),
        "is_first": np.where(y == 0, "t", "f"),
        "refund": (y == 2) * (5 + noise),
        "left_on": [float(v) if k == 2 else None for v, k in zip(noise, y, strict=True)],
        "species": [f"s{k}{i % 4}" for i, k in enumerate(y)],
        "dummies": 1 * one_hot(y),
    }
    honest = {"noise": noise, "hint": y + noise / 10, "class": rng.integers(3, size=N)}
    x, graph = read(leaks | honest | {"topic": y}, written, label="topic")
    assert [*x] == [*honest]
    assert all(repr(name) in " ".join(graph._store.origin["notes"]) for name in leaks)
    x, _ = read(leaks | {"topic": y}, written, label="topic", column=["is_second=number"])
    assert [*x] == ["is_second"]


def test_a_copy_of_a_label_with_hundreds_of_classes_is_no_feature(read, rng):
    y = rng.permutation(np.arange(1200) % 300)
    assert not read({"other": rng.permutation(300)[y], "label": y}, label="label")[0]


@either
def test_a_target_in_other_units_is_no_feature_but_its_cause_is(read, written, rng):
    size = rng.normal(size=N)
    price = np.exp(size + rng.normal(size=N) / 50).round(4)
    leaks = {"cents": (100 * price).round(), "logged": np.log(price), "debt": 5 - price}
    x, _ = read(leaks | {"size": size, "big": 1 * (price > 1), "p": price}, written, label="p")
    assert [*x] == ["size", "big"]


def test_columns_with_nothing_to_tell_are_not_taken_for_leaks(read, rng):
    columns = {f"c{i}": rng.choice([*"abcdefgh"][: 2 + i % 7], N) for i in range(20)}
    columns |= {f"f{i}": 1 * (rng.random(N) < 0.03) for i in range(20)}
    assert [*read(columns | {"t": 1 * (rng.random(N) < 0.03)}, label="t")[0]] == [*columns]


def test_y_is_a_coordinate_beside_x_and_else_a_label(read, rng):
    assert [*read({"x": rng.normal(size=N), "y": rng.normal(size=N)})[0]] == ["x", "y"]
    assert [*read({"x": rng.normal(size=(N, 2)), "y": rng.integers(3, size=N)})[0]] == ["x"]


def test_codes_written_as_digits_are_categories(read, rng):
    codes = rng.choice([512, 444, 731, 108], N)
    cases = [
        ("shop", codes.astype(str), dict, {}),
        ("shop", np.char.add("0", codes.astype(str)), as_text, {}),
        ("area_code", codes, as_text, {}),
        ("shopId", codes, dict, {}),
        ("shop", codes, as_text, {"column": ["shop=category"]}),
    ]
    for name, values, written, options in cases:
        np.testing.assert_array_equal(
            read({name: values}, written, **options)[0][name], one_hot(codes)
        )
    assert read({"shop": codes})[0]["shop"].shape == (N, 1)


def test_categories_ignore_case_and_a_large_one_is_cut_to_the_frequent(read, rng):
    x, _ = read({"c": ["Red", "red", "BLUE", "blue", "NA", "blue"]})
    assert x["c"].tolist() == [[0, 1, 0], [0, 1, 0], [1, 0, 0], [1, 0, 0], [0, 0, 1], [1, 0, 0]]
    towns = np.array([f"t{i:03}" for i in rng.permutation(900) % 150])
    np.testing.assert_array_equal(read({"town": towns})[0]["town"], one_hot(towns))
    x = read({"town": [*towns, *(f"rare{i}" for i in range(300))]})[0]["town"]
    np.testing.assert_array_equal(x, np.r_[one_hot(towns), np.zeros((300, 150))])


@pytest.mark.parametrize("cell", [",".join, "|".join, "; ".join, repr, "{%s}", list])
@pytest.mark.parametrize("names", [["de", "en", "new guinean", "pt"], ["3", "12", "40", "41"]])
def test_tags_are_a_feature_each(read, rng, cell, names):
    chosen = [rng.permutation(4)[: 1 + i % 3] for i in range(N)]
    write = (lambda tags: cell % ",".join(tags)) if isinstance(cell, str) else cell
    cells = [write([names[k] for k in own]) for own in chosen]
    x, _ = read({"tags": cells}, dict if cell is list else as_text)
    expected = [[names.index(name) in own for name in sorted(names)] for own in chosen]
    np.testing.assert_array_equal(x["tags"], expected)


def test_bins_and_genotypes_are_categories_and_lists_of_nothing_are_left_out(read, rng):
    bins, genes = (
        rng.choice(["(0, 18]", "(18, 40]", "(40, 65]"], N),
        rng.choice(["AA", "Aa", "aa"], N),
    )
    x, _ = read({"age_group": bins, "gene": genes, "empty": ["[]"] * N})
    assert [*x] == ["age_group", "gene"]
    np.testing.assert_array_equal(np.hstack([*x.values()]), np.c_[one_hot(bins), one_hot(genes)])


def test_quantities_are_numbers_whatever_their_last_word_or_type(read, rng):
    values = rng.integers(18, 60, N)
    columns = {"lines_of_code": values, "miles_to_city": values, "age": values.astype(str)}
    columns |= {"wait": [dt.timedelta(minutes=int(v)) for v in values]}
    columns |= {"value": ["<18" if v == 18 else "59+" if v == 59 else str(v) for v in values]}
    x, _ = read(columns, dict)
    np.testing.assert_allclose(np.hstack([*x.values()]).T, [stats.zscore(values)] * 5, atol=1e-5)


def test_a_date_that_means_never_is_a_gap_and_seasons_are_no_dates(read):
    ends = ["03-Mar-55", "03-Mar-75", "03-Mar-25", "9999-12-31", "Never", "0000-00-00"]
    x, _ = read({"until": ends, "season": ["2011-12", "2012-13", "2013-14"] * 2})
    assert (x["until"][:3, 0].argsort().tolist(), x["until"][:, -1].tolist()) == (
        [0, 1, 2],
        [0, 0, 0, 1, 1, 1],
    )
    assert x["season"].tolist() == np.eye(3).tolist() * 2


def test_a_wide_column_costs_the_others_no_rows_of_the_survey(read, monkeypatch, rng):
    monkeypatch.setattr(sample, "MOST_BYTES", 1 << 15)
    shops = np.array([f"s{i:02}" for i in np.arange(N) % 80])
    x, _ = read({"v": rng.normal(size=(N, 200)), "shop": shops}, dict)
    np.testing.assert_array_equal(x["shop"], one_hot(shops))


def test_a_comma_within_a_category_makes_no_tags(read, rng):
    towns = rng.choice(["Paris, France", "Lyon, France", "Bern, Switzerland"], N)
    np.testing.assert_array_equal(read({"town": towns})[0]["town"], one_hot(towns))


def test_text_becomes_hashed_words_and_names_are_left_out(read, rng):
    drawn = rng.choice([f"word{i}" for i in range(60)], (N, 6))
    text = [" ".join(row).capitalize() + "!" for row in drawn]
    x, _ = read({"review": text, "name": [f"Person {i}x" for i in range(N)]})
    expected = np.zeros_like(x["review"])
    for row, own in enumerate(drawn):
        expected[row, [zlib.crc32(word.encode()) % expected.shape[1] for word in own]] = 1
    assert [*x] == ["review"]
    np.testing.assert_array_equal(x["review"] > 0, expected)


@pytest.mark.parametrize(
    "cell",
    [
        "%s,%s,%s",
        "%s, %s, %s",
        "{%s,%s,%s}",
        "%s;%s;%s",
        "[%s %s %s]",
        "c(%s, %s, %s)",
        "[np.float64(%s), np.float64(%s), np.float64(%s)]",
    ],
)
def test_vectors_in_text(read, rng, cell):
    vectors = rng.integers(-99, 99, (12, 3)) / 8
    np.testing.assert_array_equal(read({"v": [cell % (*row,) for row in vectors]})[0]["v"], vectors)


def test_sparks_vectors_and_bigquerys_lists(read):
    dense = {"type": 1, "size": None, "indices": None, "values": [1.5, 2.0, 3.0]}
    sparse = {"type": 0, "size": 3, "indices": [2], "values": [0.5]}
    expected = [[1.5, 2, 3], [0, 0, 0.5]]
    wrapped = [{"list": [{"element": value} for value in row]} for row in expected]
    x, _ = read({"spark": [dense, sparse], "bigquery": wrapped}, dict)
    assert x["spark"].tolist() == x["bigquery"].tolist() == expected
    assert read({"v": ["[1.5,2.0,3.0]", "(3,[2],[0.5])"]})[0]["v"].tolist() == expected


@pytest.mark.parametrize(
    "form",
    [None, "%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%d/%m/%y", "%d %b %Y", "%B %d, %Y", "%Y%m%d"],
)
def test_a_date_is_its_time_and_its_place_in_the_year_and_the_week(read, rng, form):
    days = rng.integers(15_000, 19_000, N)
    dates = [dt.date(1970, 1, 1) + dt.timedelta(int(day)) for day in days]
    x, _ = read({"on": [d.strftime(form) for d in dates]}) if form else read({"on": dates}, dict)
    angles = 2 * np.pi * days[:, None] / [365.2425, 7]
    expected = np.c_[stats.zscore(days), np.sin(angles), np.cos(angles)]
    np.testing.assert_allclose(x["on"], expected, atol=1e-5)


def test_times_of_day_count_with_their_zones(read):
    x, _ = read({"at": ["2024-03-01T06:00:00Z", "2024-03-01 20:00+02:00", "Mar 2, 2024 12:00 AM"]})
    np.testing.assert_allclose(x["at"][:, 1:], [[1, 0], [-1, 0], [0, 1]], atol=1e-6)


def test_a_date_that_may_start_with_day_or_month_needs_the_user(read):
    columns = {"on": ["01/02/2024", "03/01/2024", "02/03/2024"]}
    with pytest.raises(HalographError, match=r"line 2.*'01/02/2024'.*--column 'on=date:dmy'"):
        read(columns)
    for order, ranks in {"dmy": [1, 0, 2], "mdy": [0, 2, 1]}.items():
        assert read(columns, column=[f"on=date:{order}"])[0]["on"][:, 0].argsort().tolist() == ranks


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ([*range(50), "12 kg"], {}, "line 52, column 'c': '12 kg' is not a number.*c=category"),
        (["a", "b"], {"column": ["c=number"]}, "line 2, column 'c': 'a' is not a number"),
        (["2024-01-31"] * 29 + ["2024-13"], {}, "line 31, column 'c': '2024-13' is not a date"),
        (["[0.5 1. ... 2. 3.]", "[1.5 1. ... 2. 3.]"], {}, "line 2, column 'c': .* cut short"),
        (["[0.5, 1]", "[2.5]"], {}, "line 3, column 'c': the list has 1"),
        ([1, 2], {"column": ["d=text"]}, "no column 'd'"),
        ([1, 2], {"column": ["id=number"]}, "'id' holds the ids"),
        ([None, None], {"features": "c"}, "'c' has no values"),
    ],
)
def test_a_column_that_is_not_of_its_kind_is_refused(read, values, options, message):
    with pytest.raises(HalographError, match=message):
        read({"c": values}, **options)


@pytest.mark.parametrize("place", [0, -1])
@pytest.mark.parametrize("name", ["Total", "Grand Total", ""])
def test_a_row_of_totals_is_no_node(load, name, place):
    rows = ["0,2,10.5", "1,3,20", "7,1,5"]
    rows.insert(place % 4, f"{name},6,35.5")
    graph = load(EDGES, "\n".join(["id,visits,sales", *rows]), label="sales")
    assert (graph.ids.tolist(), node_values(graph, "y")) == ([0, 1, 7], [10.5, 20, 5])


def test_a_company_named_total_is_a_node(load):
    graph = load("source,target\nBP,Shell\n", "id,sales\nBP,10\nShell,20\nTotal,17\n")
    assert graph.ids.tolist() == ["BP", "Shell", "Total"]


def test_a_large_sorted_table_is_surveyed_evenly_with_its_few_labels(read, monkeypatch, rng):
    monkeypatch.setattr(sample, "MOST_ROWS", 200)
    monkeypatch.setattr(unpacking, "BLOCK_BYTES", 4096)
    size, y = np.sort(rng.normal(50, 9, 4000)), rng.integers(2, size=4000)
    labels = [int(k) if i % 100 == 0 else None for i, k in enumerate(y)]
    x, _ = read({"size": size, "copy": 5 - y, "t": labels}, label="t")
    assert [*x] == ["size"]
    np.testing.assert_allclose([x["size"].mean(), x["size"].std()], [0, 1], atol=0.1)


def test_each_encoding_replays_from_json_and_the_first_stores_keep_theirs(read, rng):
    columns = {
        "n": [None, *rng.lognormal(0, 3, N - 1).tolist()],
        "c": rng.choice([*"abc"], N).tolist(),
        "tags": [",".join(rng.choice([*"pqrs"], 1 + i % 3)) for i in range(N)],
        "text": [f"one two three {i}" for i in range(N)],
        "on": [f"20{i % 30:02}-03-{1 + i % 28:02}" for i in range(N)],
    }
    x, graph = read(columns, dict)
    encodings = from_json(json.loads(json.dumps(graph._store.origin["encodings"])))
    assert [each.kind for each in encodings] == ["numbers", "categories", "tags", "text", "dates"]
    for each in encodings:
        column = pa.array(columns[each.column], None if each.column == "n" else pa.large_string())
        np.testing.assert_array_equal(each.encode(column, str, Gaps()), x[each.column])
        if each.kind != "text":
            again = each.encode(each.decode(x[each.column]), str, Gaps())
            np.testing.assert_allclose(again, x[each.column], atol=1e-3)

    numbers, categories = from_json(
        [
            {"column": "a", "kind": "numbers", "values": [4.0], "scales": None},
            {"column": "b", "kind": "categories", "values": ["NA", "x"], "scales": None},
        ]
    )
    assert numbers.encode(pa.array([2024, None]), str, Gaps()).tolist() == [[2024], [4]]
    text = pa.array(["NA", "X", "x"], pa.large_string())
    assert categories.encode(text, str, Gaps()).tolist() == [[1, 0], [0, 0], [0, 1]]
