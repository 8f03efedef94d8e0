import pytest

import cellfed
from tests.cluster import LINEAR, make_linear_data


@pytest.mark.slow
def test_timings_and_access_schemes_are_compared_at_equal_emulated_time():
    comparison = cellfed.compare(
        LINEAR,
        data=make_linear_data(dict.fromkeys("abcd", 1)),
        timings=["buffered", "synchronous"],
        accesses=["analog", "orthogonal"],
        seeds=1,
        jobs=1,
        set={"rounds": 4, "radio": {}, "federation.method": "fedavg", "federation.measure_every": 1},
    )
    rows = {(row["timing"], row["access"]): row for row in comparison.table}
    reference = rows.pop(("synchronous", "orthogonal"))
    assert rows.keys() == {("buffered", "orthogonal"), ("synchronous", "analog")} and reference["rounds"] == 4
    assert rows["buffered", "orthogonal"]["rounds"] > 8
    assert [row["emulated_s"] for row in rows.values()] == pytest.approx([reference["emulated_s"]] * 2, rel=0.3)
    assert "buffered under orthogonal - synchronous under" in str(comparison)
