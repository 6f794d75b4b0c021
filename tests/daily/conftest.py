import pytest

from tests.daily.days import first_run


@pytest.fixture(scope="session")
def first(tmp_path_factory):
    """The run of `init`'s job on day 1. Tests leave it as it is."""
    return first_run(tmp_path_factory.mktemp("chain"))
