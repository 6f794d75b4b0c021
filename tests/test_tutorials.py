import pandas as pd

from tests.pages import follow, write_films


def test_three_raw_files_become_a_served_ranker(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_films()
    (answer,) = follow("logs.md")
    first, second, third = answer["scores"]
    assert min(first, third) > second


def test_three_raw_files_become_a_ranked_top_ten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_films(films=80)
    (answer,) = follow("retrieval.md")
    ((items,), (scores,)) = answer["items"], answer["scores"]
    assert len(items) == 10 and scores == sorted(scores, reverse=True)
    assert all(int(item) % 2 for item in items)
    assert len(pd.read_csv("top.csv")) == 600
