import pytest


@pytest.fixture
def deadline(request):
    """Return the seconds after which a config counts as hung. Other tests may be sharing a real GPU."""
    return 10 if request.node.get_closest_marker("gpu") else 2
