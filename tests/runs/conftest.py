import pytest


@pytest.fixture
def launch(launch):
    """These tests are about runs, and not about how a command starts."""
    launch.forks = True
    return launch
