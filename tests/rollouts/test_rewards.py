"""`pdecode.reward`: against NumPy, and against transformers."""

import numpy as np
import oracle
import pytest
import tiny

import pdecode
from pdecode import PromptError, SettingError

TEXTS = [tiny.words(seed, count) for seed, count in enumerate((5, 140, 1, 30, 17))]
CHAT = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "the answer"}]


@pytest.fixture(scope="module")
def judge(made):
    """Its one label is the logit that the Llama gives token 7."""
    tensors = tiny.weights("llama")
    tensors["score.weight"] = tensors.pop("lm_head.weight")[7:8]
    settings = {"architectures": ["LlamaForSequenceClassification"], "id2label": {"0": "good"}, "pad_token_id": 3}
    return pdecode.load(made("judge", lambda path: tiny.write(path, "llama", tensors, **settings)))


def test_each_kind_of_text(judge, tmp_path):
    chat = judge.tokenizer.apply_chat_template(CHAT, return_dict=False)
    texts = [*TEXTS, "a text", CHAT, pdecode.Conversation(judge, CHAT), [*TEXTS[0], 3, 3]]
    expected = [oracle.logits(ids)[-1, 7] for ids in (*TEXTS, judge.tokenizer.encode("a text"), chat, chat, TEXTS[0])]
    for to in ("orbax", "hf"):
        pdecode.save(judge, tmp_path / to, to=to)
    for model in (judge, pdecode.load(tmp_path / "orbax"), pdecode.load(tmp_path / "hf")):
        np.testing.assert_allclose(pdecode.reward(model, texts, batch_size=3), expected, atol=1e-3)
    assert pdecode.reward(judge, []).shape == (0,)


def test_a_classifier_and_a_language_model_are_not_taken_for_each_other(judge, lm):
    for call in (
        lambda: pdecode.generate(judge, "a"),
        lambda: pdecode.score(judge, [[5]], [1]),
        lambda: pdecode.Engine(judge),
    ):
        with pytest.raises(SettingError, match=r"pdecode\.reward"):
            call()
    with pytest.raises(SettingError, match="sequence-classification"):
        pdecode.reward(lm, ["a"])
    for texts, cause in (
        ("a", "a list"),
        (["a", ""], "Row 1.*empty"),
        ([[5] * 2000], "Row 0.*context"),
        ([[999]], "999"),
    ):
        with pytest.raises(PromptError, match=cause):
            pdecode.reward(judge, texts)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "family, labels, mesh",
    [("qwen3", 1, "data=2,model=2"), ("gpt2", 2, None), ("gemma3", 3, None), ("qwen3_moe", 1, None)],
)
def test_the_logits_of_transformers(tmp_path, family, labels, mesh):
    import torch
    from transformers import AutoModelForSequenceClassification

    torch.manual_seed(0)
    base, texts = tiny.write(tmp_path / "base", family, tokenizer=False), [text[:40] for text in TEXTS]
    theirs = AutoModelForSequenceClassification.from_pretrained(base, num_labels=labels, attn_implementation="eager")
    torch.nn.init.normal_(theirs.score.weight)
    theirs.save_pretrained(tmp_path / "judge")
    with torch.no_grad():
        expected = torch.cat([theirs(torch.tensor([text])).logits for text in texts]).squeeze(1).numpy()
    np.testing.assert_allclose(pdecode.reward(pdecode.load(tmp_path / "judge", mesh=mesh), texts), expected, atol=1e-3)
