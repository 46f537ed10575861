import pytest


@pytest.fixture(autouse=True)
def _private_cache(kernel_cache):
    """Nothing that another test compiled is found."""
