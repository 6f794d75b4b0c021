"""From a retrieval bundle to lists: alone, with an index, with a ranker, and after an update."""

import pickle

import numpy as np
import pandas as pd
import pytest

import ctrdist
from ctrdist import JobError, api
from ctrdist.score import index
from tests.events import GENRES, ITEM_COUNT, ITEMS, event_job, walks
from tests.serve.served import served, switch

EVENTS = walks(users=200)
USERS = EVENTS[["user"]].drop_duplicates()
LEARNING = {"model.dim": 16, "train.epochs": 3, "train.batch_size": 64}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Has what `init`'s job trains, and its bundle."""
    folder = tmp_path_factory.mktemp("retrieval")
    api.init(EVENTS, folder / "job.yaml", join={"item": ITEMS})
    api.train(folder / "job.yaml", "train.epochs=4", "resources.cpus_per_worker=1")
    api.export(folder / "runs/job", folder / "bundle")
    return folder


@pytest.fixture(scope="module")
def ranker(folder):
    """Likes cheap items on a phone, and dear ones elsewhere."""
    rows = EVENTS.assign(device=np.where(EVENTS.index % 2, "phone", "desk"))
    rows["click"] = (rows.item < ITEM_COUNT / 2) == (rows.device == "phone")
    features = {"device": {}, "price": {"kind": "numeric", "buckets": [ITEM_COUNT / 2]}}
    job = {"features": features, "train": {"epochs": 2}}
    model = ctrdist.fit(rows, label="click", join={"item": ITEMS.assign(price=ITEMS.item)}, job=job)
    model.export(folder / "ranker")
    return ctrdist.load(folder / "ranker")


def test_the_default_job_finds_the_next_item_and_leaves_out_those_seen(folder):
    model = ctrdist.load(folder / "bundle")
    lists = model.recommend(USERS, top=3)
    had = EVENTS.groupby("user", sort=False).item.agg(list)
    next_items = [str((items[-1] + GENRES) % ITEM_COUNT) for items in had]
    assert np.mean([own in items for own, items in zip(next_items, lists.items, strict=True)]) > 0.8
    assert all(scores == sorted(scores, reverse=True) for scores in lists.scores)
    for seen, lengths in ((False, ITEM_COUNT - had.map(set).map(len)), (True, ITEM_COUNT)):
        assert (
            list(map(len, model.recommend(USERS, 100, seen=seen).items)) == np.array(lengths)
        ).all()
    assert pickle.loads(pickle.dumps(model)).recommend(USERS, top=3) == lists


def test_fit_takes_a_log_without_times_or_a_label():
    events = EVENTS.merge(ITEMS).drop(columns="time").rename(columns={"user": "customer_id"})
    model = ctrdist.fit(events, job={"train": {"epochs": 3}})
    assert model.job.model.name == "two_tower" and model.job.retrieval.item_features == ("genre",)
    (items,) = model.recommend({"customer_id": "u4"}, top=5).items
    assert {int(item) % GENRES for item in items} == {4 % GENRES}


def test_an_unknown_user_gets_popular_items_unless_the_request_has_a_history(folder):
    rows = [{"user": "new"}, {"user": None}, {"user": "new", "history": [4, 7, 10]}]
    lists = ctrdist.load(folder / "bundle").recommend(rows, top=2)
    counts = EVENTS.drop(EVENTS.groupby("user").tail(1).index).item.value_counts()
    assert lists.unknown_users == 2 and lists.items[0] == lists.items[1]
    assert [counts[int(item)] for item in lists.items[0]] == list(counts[:2])
    assert (
        not ctrdist.load(folder / "bundle")
        .recommend({"user": "u1", "seen_items": [], "history": []})
        .unknown_users
    )
    assert "13" in lists.items[2] and not {"4", "7", "10"} & set(lists.items[2])


@pytest.mark.parametrize("name", ["lists.csv", "lists.parquet"])
def test_the_command_writes_a_line_for_each_item(folder, tmp_path, command, name):
    pd.DataFrame({"user": ["u1", "=new"], "note": [1, 2]}).to_csv(tmp_path / "users.csv")
    arguments = ["recommend", folder / "bundle", tmp_path / "users.csv", tmp_path / name]
    status, said = command(*arguments, "--top", 3, "--keep", "user", "--keep", "note")
    assert status == 0 and "1 rows are of unknown users" in said
    lines = (pd.read_csv if name.endswith("csv") else pd.read_parquet)(tmp_path / name)
    assert list(lines) == ["user", "note", "rank", "item", "score"]
    assert list(lines["rank"]) == [1, 2, 3] * 2 and lines.user[3].startswith("'") == ("csv" in name)
    expected = ctrdist.load(folder / "bundle").recommend({"user": "u1"}, top=3)
    assert list(lines.item[:3].astype(str)) == expected.items[0]
    status, said = command(*arguments, "--overwrite", "--top", 1001)
    assert status == 2 and "from 1 to 1,000" in said


def test_a_ranker_orders_the_candidates_with_the_requests_columns(folder, ranker):
    model = ctrdist.load(folder / "bundle")
    rows = [{"user": "u1", "device": device} for device in ("phone", "desk")]
    lists = model.recommend(rows, top=5, ranker=ranker)
    assert max(map(int, lists.items[0])) < ITEM_COUNT / 2 <= min(map(int, lists.items[1]))
    expected = ranker.predict([{"item": item} for item in lists.items[1]], shared=rows[1])
    assert lists.scores[1] == pytest.approx(expected, abs=1e-6)
    with pytest.raises(JobError, match="needs the column 'device', which neither"):
        model.recommend({"user": "u1"}, ranker=ranker)


def test_each_kind_of_model_refuses_the_others_work(folder, ranker, tmp_path):
    with pytest.raises(JobError, match="use `recommend`"):
        ctrdist.load(folder / "bundle").predict(EVENTS)
    with pytest.raises(JobError, match="is a ranker"):
        ranker.recommend(USERS)
    with pytest.raises(JobError, match="are for rankers"):
        api.export(folder / "runs/job", tmp_path / "bundle", onnx=True)


def test_each_kind_of_feature_works_in_both_towers_and_finds_a_new_item(tmp_path):
    def described(ids, prefix):
        genres = ids % GENRES
        columns = {
            "tags": [f"t{genre}|t{3 + i % 2}" for i, genre in zip(ids, genres, strict=True)],
            "size": genres * 1.5,
            "rank": ids % 7,
            "vector": [f"{genre}|1" for genre in genres],
            "title": [f"word{genre} film" for genre in genres],
            "day": [f"2024-03-0{1 + genre}T12:00" for genre in genres],
        }
        return pd.DataFrame(columns).add_prefix(prefix)

    kinds = {
        "tags": {"kind": "multi", "dim": 4},
        "size": {"kind": "numeric"},
        "rank": {"kind": "numeric", "buckets": "ranked"},
        "vector": {"kind": "vector"},
        "title": {"kind": "text"},
        "day": {"kind": "time"},
    }
    new_items = np.arange(ITEM_COUNT + 2 * GENRES)
    described(np.arange(200), "u_").assign(user=USERS.user.values).to_csv(tmp_path / "users.csv")
    changes = {f"features.{tower}{name}": kinds[name] for tower in ("u_", "i_") for name in kinds}
    changes["features.both"] = {"kind": "cross", "columns": ["item", "i_rank"], "hash_size": 9}
    changes |= LEARNING | {"data.join.user": str(tmp_path / "users.csv"), "features.genre": None}
    items = described(new_items, "i_").assign(item=new_items)
    api.train(job := event_job(tmp_path, changes, events=EVENTS, items=items))
    lists = ctrdist.load(job.run_dir).recommend(USERS[:30], top=len(new_items)).items
    for user, items in enumerate(lists):
        first_new = next(int(item) for item in items if int(item) >= ITEM_COUNT)
        assert first_new % GENRES == user % GENRES and items.index(str(first_new)) < len(items) / 2


def test_an_update_brings_new_items_and_its_delta_has_the_index(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(index, "INDEX_FROM_ITEMS", 10)
    more = ITEM_COUNT + GENRES
    held_out = pd.read_parquet(folder / "runs/job/held_out").item.astype(int)
    listed = set(range(more)) - {min(set(EVENTS.item) - set(held_out))}
    items = pd.DataFrame({"item": sorted(listed)}).assign(
        genre=lambda x: [f"g{i % GENRES}" for i in x.item], size=lambda x: x.item % 5
    )
    day = walks(1, users=320, items=more).query("item in @listed")
    updated = ctrdist.load(folder / "runs/job").update(
        day, "features.size={kind: numeric}", join={"item": items}, run_dir=tmp_path / "run"
    )
    assert set(updated.job.retrieval.item_features) == {"genre", "size"}
    assert (
        updated.job.tables.lr
        == updated.update(walks(2, 320, items=more), accept=True).job.tables.lr
        == 0.009
    )
    updated.export(tmp_path / "delta", since=folder / "bundle")
    api.patch(folder / "bundle", tmp_path / "delta", tmp_path / "patched")
    updated.export(tmp_path / "whole")
    for name in ("index.safetensors", "bundle.json"):
        assert (tmp_path / "patched" / name).read_bytes() == (
            tmp_path / "whole" / name
        ).read_bytes()
    rows = pd.DataFrame({"user": ["u0", "u1", "u310"]})
    by_index = ctrdist.load(tmp_path / "patched").recommend(rows, top=100)
    assert by_index.items == updated.recommend(rows, top=100).items and not by_index.unknown_users
    had = pd.concat([EVENTS, day]).query("user == 'u1'").item
    assert set(map(int, by_index.items[1])) == listed - set(had)


def test_an_export_replaces_the_index_beside_a_manifest_cut_short(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(index, "INDEX_FROM_ITEMS", 10)
    api.export(folder / "runs/job", tmp_path / "bundle")
    assert (tmp_path / "bundle/index.safetensors").exists()
    manifest = tmp_path / "bundle/bundle.json"
    whole = manifest.read_bytes()
    manifest.write_bytes(whole[:200])
    api.export(folder / "runs/job", tmp_path / "bundle", overwrite=True)
    assert manifest.read_bytes() == whole


def test_it_trains_and_recommends_in_a_far_store(tmp_path, far_store):
    changes = {"run_dir": "s3://far/run", "data.prepared_dir": None, "model.name": "sasrec"}
    api.train(event_job(tmp_path, changes))
    api.export("s3://far/run", "s3://far/bundle")
    assert api.recommend("s3://far/bundle", USERS[:4], "s3://far/lists.csv") == 40


def test_a_day_whose_items_are_shuffled_is_stopped(folder, tmp_path):
    day = walks(1, users=400)
    day["item"] = np.random.default_rng(0).permutation(day.item)
    with pytest.raises(JobError, match="the earlier model's MRR"):
        api.update(folder / "runs/job", day, tmp_path / "run")


def test_compare_and_the_report_show_the_popular_items(folder, tmp_path):
    untrained = ["train.epochs=1", "train.lr=0", "tables.lr=0", f"run_dir={tmp_path}/untrained"]
    api.train(folder / "job.yaml", *untrained)
    runs = [tmp_path / "untrained", folder / "runs/job"]
    report = api.compare(*runs, folder / "runs/job/held_out", group_by="user", top=5)
    assert report["verdict"].startswith("B is better than A: its NDCG@5")
    assert report["popular"]["recall@5"] < 0.3 < report["recall@5"]["b"]
    api.report(runs, tmp_path / "page.html")
    assert "the most popular items" in (tmp_path / "page.html").read_text()


def test_the_server_recommends_and_changes_either_model(folder, ranker, tmp_path):
    api.export(folder / "runs/job", tmp_path / "fp16", dtype="fp16")
    (link := tmp_path / "current").symlink_to(folder / "bundle")
    body = {"rows": [{"user": user, "device": "phone"} for user in ("u1", "new")], "top": 4}
    expected = ctrdist.load(folder / "bundle").recommend(body["rows"], 4, ranker=ranker)
    with served(link, options=["--ranker", str(folder / "ranker")]) as server:

        def post(content, route="recommend"):
            return server.session.post(f"{server.url}/{route}", json=content)

        first = post(body).json()
        assert first["items"] == expected.items and first["unknown_users"] == 1
        assert server.metrics()["ctrdist_unknown_users_total"] == 1
        assert post({"rows": []}).json()["items"] == []
        wrong = [body | {"top": 1001}, body | {"top": "4"}, {"rows": [{"user": "u1"}]}]
        assert [post(content).status_code for content in wrong] == [400] * 3
        assert post({"rows": body["rows"] * 51}).status_code == 413
        assert post({"rows": body["rows"]}, "score").status_code == 400
        switch(link, folder / "ranker")
        server.wait_for("refused", 1)
        switch(link, tmp_path / "fp16")
        while (answer := post(body)).json()["bundle"] == first["bundle"]:
            assert answer.ok
        assert len(answer.json()["items"][0]) == 4
