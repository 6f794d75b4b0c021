from tests.serve.conftest import ranker_bundle  # noqa: F401
