"""How the tree is ranked and where it stops; and when a draft is used."""

import warnings

import numpy as np
import pytest
import tiny

import pdecode
from pdecode import Recycling, Sampling, Speculative
from pdecode.bench.models import shape_config
from pdecode.decoding.drafting.candidates import Candidates, blended
from pdecode.decoding.loop import Decoder
from pdecode.devices import Device
from pdecode.models import Placement, abstract_model
from pdecode.models.drafts.small_model import SmallModel

LIMIT = 90


@pytest.fixture(scope="module")
def twins(folder):
    """A draft that has the target's own logits. Random weights give flat ones, so it is never sure of itself."""
    return pdecode.load(folder, draft=folder)


def passes(lm, method, prompt="Hello", **options):
    options |= {"max_new_tokens": LIMIT, "stop_tokens": [], "seed": 4}
    result = pdecode.generate(lm, prompt, method=method, **options)
    assert result.tokens == pdecode.generate(lm, prompt, method=pdecode.Autoregressive(), **options).tokens
    return result.stats.forward_passes


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1.0), Sampling(3.0, top_k=9), Sampling(2.0, top_p=0.3)])
def test_a_draft_with_the_targets_logits_is_followed_deep_at_any_temperature(twins, sampling):
    assert passes(twins, Speculative(6, recycle=False), sampling=sampling) < LIMIT / 3.5


def test_without_the_noise_it_is_not(twins):
    assert passes(twins, Speculative(6, recycle=False, shared_noise=False), sampling=Sampling(2.0)) > LIMIT / 1.5


def test_boldness_moves_the_favourites_chance_and_never_the_order():
    drafted = Candidates(np.array([[7, 8, 9]]), np.array([[0.4, 0.35, 0.05]]))
    chances = np.array([blended(drafted, None, np.array([True]), x, 0.75).chances[0] for x in (-1.0, -0.1, 0.0, 2.0)])
    assert (np.diff(chances, axis=1) < 0).all() and (np.diff(chances[:, 0]) > 0).all()


@pytest.mark.full
def test_past_the_threshold_only_the_first_guesses_are_drafted(twins):
    assert passes(twins, Speculative(6, threshold=9, recycle=False)) == 1 + LIMIT // 2


@pytest.mark.full
def test_copies_share_the_tree_with_a_draft_that_knows_nothing(folder, tmp_path):
    cycle = list(range(40, 60))
    lm = pdecode.load(folder, draft=tiny.write(tmp_path, "qwen3", seed=9))
    lm, prompt = tiny.scripted(lm, [*cycle, cycle[0]]), cycle * 2
    assert passes(lm, Speculative(6), prompt) <= 1.2 * passes(lm, Recycling(6), prompt) < LIMIT / 3
    assert passes(lm, Speculative(6, recycle=False), prompt) > LIMIT / 1.3


@pytest.mark.parametrize(
    "device, batch, layers, expected",
    [("h100", 1, 2, "Speculative"), ("h100", 1, 36, "Recycling"), ("h100", 1024, 2, "Autoregressive")],
)
def test_a_draft_is_used_where_it_pays(device, batch, layers, expected):
    config, placement = shape_config("qwen3-8b"), Placement("bfloat16", "bfloat16", target=Device.named(device))
    small = config.replace(windows=config.windows[:layers], ropes=config.ropes[:layers])
    decoder = Decoder.assemble(
        abstract_model(config, placement).replace(draft=SmallModel(abstract_model(small, placement))), None, None, batch
    )
    assert type(decoder.method).__name__ == expected
    assert len(decoder.cache_layout.pools) == (2 if expected == "Speculative" else 1)


def test_a_prompt_cache_serves_runs_with_the_draft_and_without(twins):
    def cached(method):
        return pdecode.generate(
            twins, tiny.words(0, 50), method=method, cache=cache, max_new_tokens=2
        ).stats.cached_tokens

    cache, plain, drafted = pdecode.PromptCache(), pdecode.Autoregressive(), Speculative(6, recycle=False)
    assert [cached(method) for method in (plain, drafted, drafted, plain)] == [0, 0, 49, 49]


def test_a_draft_is_no_part_of_the_model(lm, twins, tmp_path):
    assert twins.identity == lm.identity
    with pytest.warns(UserWarning, match="draft is not stored"):
        pdecode.save(twins, tmp_path / "saved")
    with warnings.catch_warnings(action="error"):
        assert pdecode.load(tmp_path / "saved").model.draft is None
    with pytest.raises(pdecode.SettingError, match=r"needs a draft.*draft="):
        pdecode.generate(lm, "a", method=Speculative())


@pytest.mark.full
def test_one_memory_serves_drafts_with_recycling_and_without(twins):
    memory, options = pdecode.DraftMemory(), {"max_new_tokens": 8, "stop_tokens": []}
    methods = [Speculative(4, recycle=recycle) for recycle in (False, True, False)]
    plain = pdecode.generate(twins, [5, 6], method=pdecode.Autoregressive(), **options).tokens
    assert [pdecode.generate(twins, [5, 6], method=x, memory=memory, **options).tokens for x in methods] == [plain] * 3
    nothing = pdecode.decode(twins, [[5, 6]], [2], method=pdecode.Autoregressive(), **options).memory
    assert (
        pdecode.decode(twins, [[5, 6]], [2], method=Recycling(2), memory=nothing, **options).tokens[0].tolist() == plain
    )
