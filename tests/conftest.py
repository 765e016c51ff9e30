import jax
import pytest


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    # Thousands of them would run the process out of memory maps.
    yield
    jax.clear_caches()
