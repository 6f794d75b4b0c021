from tests.pages import follow, write_films


def test_three_raw_files_become_a_served_ranker(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_films()
    (answer,) = follow("logs.md")
    first, second, third = answer["scores"]
    assert min(first, third) > second
