import pytest
from running import wait_for
from scripted import Scripted


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    doors = Scripted(tmp_path_factory.mktemp("v4"))
    yield doors
    doors.close()


@pytest.fixture
def doors(shared):
    """Each test must leave no stream behind."""
    yield shared
    wait_for(
        lambda: not shared.cluster.streams and not shared.cluster.frontend.output_processor.request_states
    )
