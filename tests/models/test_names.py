"""Arrays and settings keep the names under which release 0.1.0 stored them."""

import json

import pytest
import tiny

from pdecode.loading.families import read_config
from pdecode.models import Placement, abstract_model

# `dataclasses.asdict` of each tiny family's configuration, and the names of its arrays, before the fields were renamed.
RELEASED = json.loads((tiny.ROOT / "tests" / "data" / "stored_names.json").read_text())


@pytest.mark.parametrize("family", RELEASED)
def test_every_stored_name_still_means_what_it_did(family):
    config = read_config(RELEASED[family]["config.json"], {})
    stored = json.loads(json.dumps(config.stored()))
    assert stored.items() >= RELEASED[family]["settings"].items()
    assert sorted(abstract_model(config, Placement()).arrays()) == RELEASED[family]["arrays"].split()
    assert read_config(RELEASED["llama"]["config.json"], {}).with_stored(stored) == config
