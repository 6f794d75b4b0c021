from tests.jobs import launch_of, make_job, write_csv


def test_a_new_run_warns_of_a_history_that_holds_its_clicked_candidate(tmp_path, capsys):
    rows = [
        {"label": n % 2, "item": f"i{n % 7}", "history": f"a|i{n % 7}" if n % 2 else "a|b"}
        for n in range(100)
    ]
    write_csv(tmp_path / "train.csv", rows)
    features = {"item": {}, "history": {"kind": "sequence", "target": "item"}}
    launch_of(make_job(tmp_path, {"features": features, "data.valid": None}))
    assert "Warning: 'history' may give the label away" in capsys.readouterr().out
