import pytest
import tiny
import tiny_drafts

import pdecode


@pytest.fixture(scope="session")
def target_folder(made):
    return made("seven layers", lambda path: tiny.write(path, "llama", num_hidden_layers=tiny_drafts.LAYERS))


@pytest.fixture(scope="session")
def drafted(made, target_folder):
    """`drafted(format)` loads the target with that draft."""
    return lambda name, **options: pdecode.load(
        target_folder, draft=made(name, tiny_drafts.FORMATS[name].write), **options
    )
