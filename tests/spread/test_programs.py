"""Random programs give on spread tensors what they give on plain ones."""

import pytest
from programs import differences


@pytest.mark.parametrize(("workers", "count"), [(1, 150), (3, 150)])
@pytest.mark.in_ci
def test_random_programs(run, workers, count):
    assert run(differences, 1000 * workers, count, workers=workers) == []


@pytest.mark.long
@pytest.mark.parametrize("part", range(1, 21))
def test_ten_thousand_random_programs(run, part):
    workers = 1 if part <= 8 else 2 if part <= 16 else 3
    assert run(differences, 10_000 * part, 500, workers=workers, seconds=280) == []
