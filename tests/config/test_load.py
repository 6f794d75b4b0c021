import pytest

from ctrdist.config import recipes
from ctrdist.config.load import job_text, load_job
from ctrdist.errors import JobError
from ctrdist.launch.resolve import check_model

BASE = "run_dir: run\ndata: {train: rows.csv}\nfeatures: {a: {}, b: {}}\n"
RECIPES = sorted(path for path in recipes.folder().rglob("*.yaml") if path.stem != "base")


@pytest.fixture
def base(tmp_path):
    (path := tmp_path / "base.yaml").write_text(BASE)
    return path


def test_a_job_extends_its_base_and_overrides_come_last(base):
    (path := base.with_name("job.yaml")).write_text(
        "extends: base.yaml\ntrain: {epochs: 3, lr: 1e-2}\nfeatures: {b: null}"
    )
    job = load_job(path, ["train.epochs=4", "resources.workers=[1, 3]", "data.valid=null"])
    assert (job.train.epochs, job.train.lr, list(job.features)) == (4, 0.01, ["a"])
    assert job.resources.worker_range == (1, 3)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=2", "unknown key 'train.epoch'; did you mean 'train.epochs'?"),
        ("features.a.hashsize=9", "did you mean 'features.a.hash_size'?"),
        ("train.batch_size=0", "train.batch_size: input should be greater than 0, but is 0"),
        ("train.lr=.nan", "train.lr"),
        ("model.name=deepfn", "'deepfm'"),
        ("model.name=fnn", "model.init_from"),
        ("resources.workers=[3, 2]", "[min, max]"),
        ("tables.sharding=column_wise", "rowwise_adagrad would keep a state for each column"),
        ("tables.pin.c=row_wise", "no table 'c'"),
        ("features.label={}", "is the label"),
        ("features.a.scale=none", "`scale` does not apply to a categorical"),
        ("epochs", "write key=value"),
    ],
)
def test_a_wrong_key_or_value_is_named(base, override, message):
    with pytest.raises(JobError) as refusal:
        load_job(base, [override])
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    "override",
    ["run_dir=s3://key:hunter2@bucket/run", "resources.env.AWS_SECRET_ACCESS_KEY=hunter2"],
)
def test_secrets_are_refused_and_not_repeated(base, override):
    with pytest.raises(JobError) as refusal:
        load_job(base, [override])
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has none"),
        (BASE + "run_dir: other", "'run_dir' is given twice"),
        (BASE + "train: [", "line 4: not valid YAML"),
        ("extends: base.yaml", "extends itself"),
        ("extends: gone.yaml", "can't read the job file"),
    ],
)
def test_a_wrong_file_is_named(base, text, message):
    base.write_text(text)
    with pytest.raises(JobError, match=message):
        load_job(base)


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_each_recipe_is_a_job_that_can_be_stored(path, tmp_path):
    check_model(job := load_job(path))
    (copy := tmp_path / "job.yaml").write_text(job_text(job))
    assert load_job(copy) == job
