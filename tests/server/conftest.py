import pytest
from servers import serving, with_thoughts_and_tools


@pytest.fixture(scope="module")
def talker(lm):
    return with_thoughts_and_tools(lm)


@pytest.fixture(scope="module")
def server(talker):
    with serving(talker) as server:
        yield server
