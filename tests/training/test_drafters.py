import json

import jax
import numpy as np
import pytest
import tiny

import pdecode
from pdecode import Speculative, train

ROWS = [{"prompt": row["prompt"]} for row in tiny.alphabet_rows()]
QUICK = {"steps": 4, "save_every": 2, "answer_tokens": 8, "block_size": 3, "draft_vocab": 64, "validation": 0.2}


@pytest.mark.full
def test_bfloat16_follows_the_loss_of_float32(folder, tmp_path):
    settings = {"drafter": "dflash", "steps": 12, "save_every": 4, "block_size": 4, "batch_size": 4, "validation": 0}
    wide, narrow = (
        [x["training"]["loss"] for x in pdecode.train(lm, tiny.alphabet_rows(), tmp_path / name, **settings).history]
        for name, lm in ((name, pdecode.load(folder, name)) for name in ("float32", "bfloat16"))
    )
    assert narrow == pytest.approx(wide, rel=0.02) and narrow[-1] < 0.95 * narrow[0]


@pytest.mark.full
@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_it_learns_the_models_own_answers_from_prompts_alone(block_lm, trained_drafter, kind):
    """The accepted length that training reports is what decoding finds."""
    folder = trained_drafter(kind)
    held_out = json.loads((folder / "pdecode.json").read_text())["training"]["history"][-1]["validation"]
    assert held_out["agreement"] > 0.9 and 3.3 < held_out["accepted_length"] <= 4
    lm = pdecode.load(folder)
    jax.tree.map(np.testing.assert_array_equal, lm.model.without_draft(), block_lm.model)
    result = pdecode.generate(lm, "from K", method=Speculative(4, recycle=False))
    assert result.text == tiny.recital("K") and result.stats.forward_passes <= 6


@pytest.mark.full
@pytest.mark.parametrize(
    "kind, mesh", [pytest.param("eagle3", "data=2,model=2", marks=pytest.mark.long), ("dflash", None)]
)
def test_a_killed_run_resumes_to_the_same_result(folder, tmp_path, kind, mesh):
    def die(entry):
        raise KeyboardInterrupt

    lm, settings = pdecode.load(folder, mesh=mesh), QUICK | {"drafter": kind, "batch_size": 2}
    whole, seen = train(lm, ROWS[:6], tmp_path / "whole", **settings), []
    with pytest.raises(KeyboardInterrupt):
        train(lm, ROWS[:6], tmp_path / "killed", report=die, **settings)
    with pytest.raises(pdecode.CheckpointError, match="another model, data or settings"):
        train(lm, ROWS[:6], tmp_path / "killed", **settings, anchors=4)
    with pytest.raises(pdecode.CheckpointError, match="another model, data or settings"):
        train(lm.replace(model=pdecode.add_lora(lm.model)), ROWS[:6], tmp_path / "killed", **settings)
    assert train(lm, ROWS[:6], tmp_path / "killed", report=seen.append, **settings).history == whole.history
    assert seen == whole.history[1:]
    jax.tree.map(
        np.testing.assert_array_equal, pdecode.load(folder, mesh=mesh, draft=tmp_path / "killed").model, whole.lm.model
    )

    # Neither the mesh, nor accumulation, nor recomputing changes what is learned.
    other = train(
        pdecode.load(folder), ROWS[:6], tmp_path / "other", **settings | {"batch_size": 1}, accumulate=2, remat=True
    )
    assert [e["training"]["loss"] for e in other.history] == pytest.approx(
        [e["training"]["loss"] for e in whole.history], abs=2e-3
    )


@pytest.mark.full
def test_it_serves_other_weights_with_a_warning_but_no_other_shape(folder, trained_drafter, tmp_path):
    with pytest.warns(UserWarning, match="trained for other weights"):
        assert (
            pdecode.load(folder, draft=trained_drafter("eagle3"), draft_weights="int8").model.draft.fusion.scale
            is not None
        )
    with pytest.raises(pdecode.CheckpointError, match="number of layers is 2, and this one's is 3"):
        pdecode.load(tiny.write(tmp_path, "llama", num_hidden_layers=3), draft=trained_drafter("eagle3"))
    with pytest.raises(pdecode.CheckpointError, match="holds a pdecode drafter"):
        pdecode.load(folder, adapter=trained_drafter("eagle3"))


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"drafter": "medusa"}, "drafter must be one of"),
        ({"drafter": "eagle3", "rank": 4}, "rank has no meaning"),
        ({"drafter": "eagle3", "draft_layers": 2}, "draft_layers has no meaning"),
        ({"draft_vocab": 100}, "draft_vocab has no meaning"),
        ({"drafter": "dflash", "draft_window": 0}, "draft_window must be an integer"),
    ],
)
def test_a_setting_that_does_not_apply(lm, tmp_path, settings, message):
    with pytest.raises(pdecode.SettingError, match=message):
        train(lm, ROWS, tmp_path / "out", **settings)


@pytest.mark.full
def test_the_shipped_drafter():
    folder = tiny.ROOT / "checkpoints" / "smollm2-135m-eagle3"
    assert sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) < 2 * 10**7
    lm, prompts = pdecode.load(tiny.SMOL, draft=folder), ["Why is the sky blue?", "How do I boil an egg?"]
    free, drafted = (
        [pdecode.generate(lm, prompt, method=method, max_new_tokens=48) for prompt in prompts]
        for method in (pdecode.Recycling(8), Speculative(8))
    )
    assert [result.tokens for result in drafted] == [result.tokens for result in free]
    assert sum(r.stats.forward_passes for r in free) >= 1.1 * sum(r.stats.forward_passes for r in drafted)
