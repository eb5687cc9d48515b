"""The matrices that both frameworks are checked on, and what scipy says of them."""

import doctest
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

DATA = os.environ.get("HALOGRAPH_TEST_DATA")
DEVICES = [1, 2, 4, 8]


def random(rows, columns, entries, seed=0):
    """With duplicates, and nothing in the last rows."""
    rng = np.random.default_rng(seed)
    places = rng.integers([rows * 3 // 4, columns], size=(entries, 2)).T
    return sp.coo_array((rng.normal(size=entries), places), (rows, columns))


SQUARE = random(300, 300, 5000)
GENERATED = {
    "square": SQUARE,
    "wide": random(3, 40, 30),
    "no entries": sp.coo_array((5, 4)),
    "no rows": sp.coo_array((0, 4)),
}


def published():
    found = {}
    for path in sorted(Path(DATA, "formats/mtx").glob("*.mtx*")):
        try:
            matrix = sp.coo_array(scipy.io.mmread(path, spmatrix=False))
        except ValueError:
            continue
        if matrix.dtype.kind != "c":
            found[path.name] = matrix
    assert len(found) > 15
    edges = np.loadtxt(Path(DATA, "slashdot/soc-Slashdot0902.txt.gz"), np.int32).T
    return found | {"slashdot": sp.coo_array((np.ones(edges.shape[1]), edges))}


def cases():
    """Each matrix on each number of devices takes minutes to compile, so HALOGRAPH_TEST_ALL asks
    for that. Otherwise the published ones are joined into one, and each case has one number."""
    real = published() if DATA else {}
    if os.environ.get("HALOGRAPH_TEST_ALL"):
        chosen = [(*pair, n) for pair in (GENERATED | real).items() for n in DEVICES]
    else:
        chosen = [(*pair, n) for pair, n in zip(GENERATED.items(), [4, 2, 1, 2], strict=True)]
        chosen += [("published", sp.block_diag(list(real.values())), 2)] if real else []
    return [pytest.param(matrix, n, id=f"{name}-{n}") for name, matrix, n in chosen]


def problem(matrix, *width):
    """x, the weight of each number of the product in a loss, and the product with its gradients."""
    rng = np.random.default_rng(1)
    x, weight = (rng.normal(size=(size, *width)) for size in matrix.shape[::-1])
    of_values = (weight[matrix.row] * x[matrix.col]).sum(tuple(range(1, x.ndim)))
    return x, weight, (matrix.tocsr() @ x, matrix.T.tocsr() @ weight, of_values)


def assert_close(found, expected, tolerance=1e-9):
    for own, right in zip(found, expected, strict=True):
        assert own.shape == right.shape
        scale = np.abs(right).max(initial=1)
        np.testing.assert_allclose(np.asarray(own, float), right, 0, tolerance * scale)


def examples_in(root, heading):
    """The blocks at the top of the page, and those under `heading`."""
    page = (root / "docs/sparse.md").read_text()
    parts = (page.split("\n## ")[0], page.split(f"\n## {heading}\n")[1].split("\n## ")[0])
    return tuple(re.findall(r"(?ms)^```python\n(.*?)^```", "\n".join(parts)))


def check_examples(heading):
    """Today's, and those of each release in which they differ."""
    tests = Path(__file__).parents[1]
    for examples in {
        examples_in(root, heading) for root in [tests.parent, *tests.glob("released/*")]
    }:
        names = {}
        for example in examples:
            exec(compile(example, "sparse.md", "exec"), names)
        check_results(names)


def check_docstring(matrix_class):
    names = dict(vars(sys.modules[matrix_class.__module__]))
    example = doctest.DocTestParser().get_doctest(matrix_class.__doc__, names, "matrix", None, 0)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted > failed == 0


def check_results(names):
    links = names["links"].toarray()
    ranks = np.linalg.solve(
        np.eye(len(links)) - 0.85 * links, np.full(len(links), 0.15 / len(links))
    )
    assert_close([names["y"], names["ranks"]], [links @ names["x"], ranks], 1e-5)
    assert names["losses"][-1] < 0.8 * names["losses"][0]
