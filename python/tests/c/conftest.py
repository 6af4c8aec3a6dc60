import library
import pytest
from support import eventually


@pytest.fixture
def c(device):
    """Fails the test if memory is left on any resource once the test's arrays have been released."""
    with library.Session(device) as session:
        yield session
        session.release_all()
        resources = session.inputs, session.out, session.temp
        eventually(lambda: all(session.usage(resource).current_bytes == 0 for resource in resources))
