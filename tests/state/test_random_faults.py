"""A sample of `python -m tests.faults`, which checks each stream's text as it goes."""

import pytest

from tests import faults


@pytest.mark.slow
async def test_one_fault_breaks_no_stream():
    outcomes = await faults.run(4, seed=1)
    assert {outcome.faults[0].split()[0] for outcome in outcomes} == {"client", "engine", "proxy", "redis"}
    assert faults.wrongly_broken(outcomes) == []
