import pytest


@pytest.fixture
def warm_cache(request, cache, tmp_path_factory, monkeypatch):
    """One cache in place of each test's own, so that a slice is listed and tokenized once."""
    name = "real slices" if "shared" in request.fixturenames else "made-up slices"
    monkeypatch.setenv("LM_DATAMODULES_CACHE", str(tmp_path_factory.getbasetemp() / name))
