import pytest


@pytest.fixture
def launch(launch):
    launch.forks = True
    return launch
