import gc
import weakref

import pytest

from podlaunch_payload.train import importing


class Cycle:
    def __init__(self):
        self.itself = self


def test_garbage_is_collected_again_after_an_import_even_one_that_fails(request):
    request.addfinalizer(gc.unfreeze)
    with pytest.raises(ImportError), importing.without_garbage_collection():
        assert not gc.isenabled()
        raise ImportError
    assert gc.isenabled() and gc.get_freeze_count()

    garbage = weakref.ref(Cycle())
    gc.collect()
    assert garbage() is None
