import cellfed


def test_replay_accepts_a_column_of_months(tmp_path):
    months = ("2026-01", "2025-12", "2026-02")
    lines = [f"a,{month},{index},{index % 7}" for month in months for index in range(30)]
    (path := tmp_path / "rows.csv").write_text("\n".join(["site,month,x,y", *lines]))
    data = {"path": str(path), "task": "regression", "targets": ["y"], "subnode_by": "site", "replay_by": "month"}
    result = cellfed.simulate({"rounds": 1, "data": data, "training": {"iterations": 1}})
    assert result.summary["lifecycle"]["scored_periods"] == 2
