import importlib

import pytest


@pytest.fixture
def both(request):
    """The compiled module and its twin, named by the test's file."""
    name = request.path.stem.removeprefix("test_")
    return [
        importlib.import_module(f"tokenstream.kernels.{k}.{name}") for k in ("compiled", "twins")
    ]
