import pytest

from ctrdist import api
from tests.rankers import ranker_job


@pytest.fixture(scope="session")
def ranker_bundle(tmp_path_factory):
    """With every kind of field, three tasks, and searches of up to 2,000 ids."""
    folder = tmp_path_factory.mktemp("ranker")
    api.train(job := ranker_job(folder, {"features.searches.max_length": 2000}))
    api.export(job.run_dir, folder / "bundle")
    return folder / "bundle"
