import os

import pytest


@pytest.fixture(scope="module")
def without_fsync():
    """Skip the wait for the disk, which is most of the time of a property test that writes many small files."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        yield
