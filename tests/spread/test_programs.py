"""Random programs give on spread tensors what they give on plain ones."""

import pytest
from programs import differences


@pytest.mark.parametrize(("workers", "count"), [(1, 150), (3, 150)])
def test_random_programs(run, workers, count):
    assert run(differences, 1000 * workers, count, workers=workers) == []


@pytest.mark.long
@pytest.mark.parametrize("part", range(1, 21))
def test_ten_thousand_random_programs(run, part):
    assert run(differences, 10_000 * part, 500, workers=2 + part % 2, seconds=280) == []
