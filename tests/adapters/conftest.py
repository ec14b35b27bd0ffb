import gc

import pytest

pytest.register_assert_rewrite("tune_contract")


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """A transformers trainer collects garbage as it starts, which with every framework's modules in
    memory takes longer than a test's training."""
    gc.freeze()
    yield
    gc.unfreeze()
