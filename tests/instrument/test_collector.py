"""Planning leaves the caller's garbage collector as it was."""

import gc

import pytest

from dryfit.instrument import collector


@pytest.mark.parametrize("was_enabled", [True, False])
def test_a_pause_ends_as_it_began_even_on_an_error(was_enabled):
    (gc.enable if was_enabled else gc.disable)()
    try:
        with pytest.raises(KeyError, match="False"), collector.paused():
            raise KeyError(gc.isenabled())
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()
