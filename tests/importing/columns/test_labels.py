"""A label's kind, and the values that mean no label."""

import numpy as np
import pytest
from store.contents import node_values

from halograph import HalographError

EDGES = "source,target\n0,1\n"
NAN = float("nan")
MULTI = {"label_kind": "multilabel"}


@pytest.fixture
def read(load):
    """Import labels that are given as `a|b|c` for a text file, or as a list for Parquet."""

    def read(written, name="y", **options):
        nodes = {"id": range(len(written)), name: written}
        if isinstance(written, str):
            nodes = f"id\t{name}\n" + "".join(
                f"{i}\t{y}\n" for i, y in enumerate(written.split("|"))
            )
        graph = load(EDGES, nodes, label=name, **options)
        values = graph._store.label_values()
        return graph._store.labels.kind, node_values(graph, "y"), values and values.to_pylist()

    return read


@pytest.mark.parametrize(
    ("written", "options", "y", "values"),
    [
        ("10|NA|2", {}, [1, -1, 0], [2, 10]),
        ("1|unknown|2", {}, [0, -1, 1], [1, 2]),
        ("1|-1|1", {}, [1, 0, 1], [-1, 1]),
        ("2|-1|0|1", {}, [2, -1, 0, 1], [0, 1, 2]),
        ("-2|-1|0|1", {}, [0, 1, 2, 3], [-2, -1, 0, 1]),
        ("1|-1|0", {"unlabelled": "-1"}, [1, -1, 0], [0, 1]),
        ("1.0|-1.0|0.0", {"unlabelled": "-1"}, [1, -1, 0], [0, 1]),
        ("1|-1|0", {"unlabelled": ""}, [2, 0, 1], [-1, 0, 1]),
        ("cat|NULL|dog|NA|\\N|None", {}, [0, -1, 1, -1, -1, -1], ["cat", "dog"]),
        ("cat|NULL", {"unlabelled": ""}, [1, 0], ["NULL", "cat"]),
        ("NA||EU", {}, [1, -1, 0], ["EU", "NA"]),
        ("None|Mild|Severe", {}, [1, 0, 2], ["Mild", "None", "Severe"]),
        ("Cat|cat|Cat|Dog", {}, [0, 0, 0, 1], ["Cat", "Dog"]),
        ("AA|Aa|aa", {}, [0, 1, 2], ["AA", "Aa", "aa"]),
        ("(0, 18]|(18, 40]|(0, 18]", {}, [0, 1, 0], ["(0, 18]", "(18, 40]"]),
        (
            "a, x|a, y|b, x|b, y|c, x|c, y",
            {},
            [*range(6)],
            [f"{a}, {b}" for a in "abc" for b in "xy"],
        ),
        ("1.0|2.0||1.0", {"name": "rating"}, [0, 1, -1, 0], [1, 2]),
        ("007|7|007", {}, [0, 1, 0], ["007", "7"]),
        ("1.0||2.0|0.0|1", {}, [1, -1, 2, 0, 1], [0, 1, 2]),
        ("0.5|2", {"column": ["y=category"]}, [0, 1], ["0.5", "2"]),
        ("[0, 1, 0]|[0, 0, 0]|[1, 0, 0]", {}, [1, -1, 0], [0, 1, 2]),
        ([[0, 1], None, [1, 0]], {"label_kind": "class"}, [1, -1, 0], [0, 1]),
        (["1.5", None, "2"], {}, [0, -1, 1], ["1.5", "2"]),
        ([True, None, False], {}, [1, -1, 0], [False, True]),
        ([2.0, NAN, 1.0], {}, [1, -1, 0], [1.0, 2.0]),
    ],
)
def test_classes(read, written, options, y, values):
    assert read(written, **options) == ("class", y, values)


@pytest.mark.parametrize(
    ("written", "options", "y", "values"),
    [
        ("['b', 'a']||[]", {}, [[1, 1], [-1, -1], [0, 0]], ["a", "b"]),
        ("b; a|b|", MULTI, [[1, 1], [0, 1], [-1, -1]], ["a", "b"]),
        ("b;a|b|a", {}, [[1, 1], [0, 1], [1, 0]], ["a", "b"]),
        ("[0 1]|[1 1]|[0 0]", {}, [[0, 1], [1, 1], [0, 0]], None),
        ("[0.0, 1.0]|[nan, nan]|[1.0, 1.0]", {}, [[0, 1], [-1, -1], [1, 1]], None),
        ([[0.0, 1.0], [NAN, NAN], [0.0, 0.0]], MULTI, [[0, 1], [-1, -1], [0, 0]], None),
        ([[9, 4], None, [9]], {}, [[1, 1], [-1, -1], [0, 1]], [4, 9]),
    ],
)
def test_several_labels(read, written, options, y, values):
    assert read(written, **options) == ("multilabel", y, values)


@pytest.mark.parametrize(
    ("written", "options", "y"),
    [
        ("0.5||2", {}, [0.5, NAN, 2]),
        ("0.5|-999|2", {}, [0.5, NAN, 2]),
        ("0.5|-1|2", {}, [0.5, -1, 2]),
        ("1||2", {"label_kind": "regression"}, [1, NAN, 2]),
        ("250.0|17.0|3000.0", {}, [250, 17, 3000]),
        ("1.0|2.0|1.0|2.0", {"name": "rating"}, [1, 2, 1, 2]),
        ([*range(5000, 5300, 3)], {}, range(5000, 5300, 3)),
        ([*range(100)] * 2, {"name": "target"}, [*range(100)] * 2),
        ([f"{i}.5" for i in range(30)], {}, np.arange(30) + 0.5),
        ([*range(30)] * 6, {"name": "Age"}, [*range(30)] * 6),
        ([[0.5, 1], None, [2, 3]], {}, [[0.5, 1], [NAN, NAN], [2, 3]]),
    ],
)
def test_regression_targets(read, written, options, y):
    kind, found, _ = read(written, **options)
    assert kind == "regression"
    np.testing.assert_array_equal(found, y)


def test_many_whole_numbers_that_recur_are_classes_if_they_are_counted_or_named_so(read):
    assert read([*range(40)] * 6)[0] == read([*range(100, 900, 20)] * 6, "label")[0] == "class"


@pytest.mark.parametrize(
    ("written", "options", "message"),
    [
        ("1|-1|0", {}, "line 3.*'-1' may be a class.*--unlabelled=-1"),
        ([*range(40)] * 12, {"name": "level"}, "40 whole numbers.*--label-kind"),
        ("0.5|1.5|high", {}, "line 4.*'high' is not a number"),
        ("[0, 1]|[1, 1]", {"label_kind": "class"}, "line 3.*is not one class"),
        ([None, None], {}, "no node has a label"),
        ("NA|NULL", {}, "no node has a label"),
    ],
)
def test_doubtful_labels_are_refused(read, written, options, message):
    with pytest.raises(HalographError, match=message):
        read(written, **options)
