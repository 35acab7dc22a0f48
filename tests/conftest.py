import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def without_the_user_s_calibration(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DRYFIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
