import dataclasses
from dataclasses import replace

import pytest
import tiny
from marks import slow

import pdecode
from pdecode import Sampling, Skeleton, generate
from pdecode.engine.core import Core
from pdecode.engine.scheduler import Scheduler
from pdecode.engine.tickets import Ticket
from pdecode.sampling.noise import row_seed
from pdecode.skeleton import answer, model_router
from pdecode.skeleton.assembly import Assembly
from pdecode.skeleton.outline import outline_format, parse_outline
from pdecode.skeleton.router import suits_skeleton
from pdecode.skeleton.sentences import whole_sentences
from pdecode.skeleton.settings import fill
from pdecode.text.query import make_query

PROMPTS = {"outline_prompt": "A list, please: {question}", "point_prompt": "About {question}\n{outline}\nOn {number}"}
SHORT = Skeleton("always", point_tokens=10, max_points=3, **PROMPTS)
OPTIONS = {"method": pdecode.Recycling(4), "sampling": Sampling(1.0), "seed": 3}


@pytest.fixture
def outline(monkeypatch):
    """A model with random weights writes no sensible outline, so tests can dictate what it is read as."""

    def dictate(text):
        monkeypatch.setattr(answer, "parse_outline", lambda _, most: parse_outline(text, most))

    dictate("1. Eggs\n2. Milk\n3. eggs\n4. Tea")
    return dictate


@pytest.mark.parametrize(
    "text, titles",
    [
        ("1. A\n2. B", "A|B"),
        ("Sure:\n1) A\n\n2) B.\nThat is all.", "A|B"),
        ("**1.** A\n**2. B**:\n### 3. C", "A|B|C"),
        ("- A\n- B\n* C", "A|B|C"),
        ("1.\n- A\n- B", "A|B"),
        ("1. A 2. B, 3) C", "A|B|C"),
        ("1. A\n2.\n3. B", "A|B"),
        ("1. A\n1. B\n7. C", "A|B|C"),
        ("1. A\n   - detail\n   1. more\n2. B", "A|B"),
        (
            "1. It costs 2.5 dollars\n3.5 dollars is more\n2. Built in 1999. Then sold",
            "It costs 2.5 dollars|Built in 1999. Then sold",
        ),
        ("1. Starts at 2. Ends late\n2. B", "Starts at 2. Ends late|B"),
        ("1. Same\n2. same.\n3. SAME\n4. Same\n5. Same", "Same"),
        ("1. Costs of rent\n2. Cost of the rent\n3. Cost of land", "Costs of rent|Cost of land"),
        ("No list here.", ""),
        ("\n".join(f"{n}. P{n}" for n in range(1, 41)), "|".join(f"P{n}" for n in range(1, 11))),
    ],
)
def test_the_parser(text, titles):
    assert "|".join(heading.title for heading in parse_outline(text, 10)) == titles


@pytest.mark.parametrize(
    "text, after",
    [
        ("1. A\n2. B (after 1)\n3. C (After points 1 and 2).", [(), (1,), (1, 2)]),
        ("1. A (after 2)\n2. B (after 2, 9)\n3. C (after 1-2)", [(), (), (1, 2)]),
        ("1. A\n2. a\n3. B\n4. C (after 2, 3)", [(), (), (1, 2)]),
        ("1. A 2. B (after 1, 3) 3. C (after 2)", [(), (1,), (2,)]),
    ],
)
def test_dependencies_are_on_earlier_points_under_their_final_numbers(text, after):
    assert parse_outline(text, 10) == list(zip("ABC", after))
    assert parse_outline("1. Europe (after 1945)", 10) == [("Europe (after 1945)", ())]


@pytest.mark.full
def test_a_dependent_point_sees_the_text_of_those_that_it_names(lm, outline):
    outline("1. Eggs\n2. Milk\n3. Tea (after 2)")
    result = generate(lm, "food", skeleton=SHORT, **OPTIONS)
    chat = [
        {"role": "user", "content": "About food\n1. Eggs\n2. Milk\n3. Tea\nOn 3"},
        {"role": "assistant", "content": f"2. {result.points[1].text}\n3. Tea:"},
    ]
    alone = generate(lm, chat, max_new_tokens=10, stop="\n", **OPTIONS | {"seed": row_seed(3, 3)})
    assert [point.after for point in result.points] == [(), (), (2,)] and result.points[2].tokens == alone.tokens
    last = len(lm.tokenizer.encode(f"\n3. {result.points[2].text}"))
    assert max(result.commits[:-last]) < result.commits[-1] <= result.stats.forward_passes


@pytest.mark.full
def test_a_dependent_point_without_room_for_the_others_says_so(lm, outline, monkeypatch):
    outline("1. Eggs\n2. Tea (after 1)")
    monkeypatch.setattr(Assembly, "lines_before", lambda _, point: "x" * lm.model.config.max_model_len * point)
    result = generate(lm, "food", skeleton=SHORT, **OPTIONS)
    assert result.points[1].after == () and "'Tea' did not see" in result.notes[0]


def test_what_earlier_points_have_said_is_cut(lm):
    said = " Green tea calms the nerves."
    texts = [said, " GREEN tea calms the nerves, too. Yes.", f" Milk is white and cold.{said} More."]
    question = make_query(lm, "food", pdecode.Options())
    joined, shown = Assembly(lm, question, parse_outline("1. A\n2. B\n3. C (after 1, 2)", 3), written(lm, "")), ""
    for point in (2, 0, 1):
        for event in (*map(pdecode.Piece, texts[point]), written(lm, texts[point])):
            shown += "".join(piece.text for piece in joined.add(point, event))
    result = joined.result()
    assert shown == result.text == lm.tokenizer.decode(result.tokens) == f"1. A:{said}\n2. C: Milk is white and cold."
    assert result.points[1].after == (1,) and len(result.notes) == 2


@pytest.mark.parametrize(
    "text, kept", [(" Hot. Or", " Hot."), (" Hot. Or cold.", " Hot. Or cold."), (" Hot or", " Hot or")]
)
def test_a_point_that_meets_its_limit_ends_with_a_whole_sentence(lm, text, kept):
    question = make_query(lm, "food", pdecode.Options())
    joined, shown = Assembly(lm, question, parse_outline("1. A\n2. B", 2), written(lm, "")), ""
    for point in (0, 1):
        for event in (*map(pdecode.Piece, text), dataclasses.replace(written(lm, text), finish_reason="length")):
            shown += "".join(piece.text for piece in joined.add(point, event))
    result = joined.result()
    assert shown == result.text == lm.tokenizer.decode(result.tokens) == f"1. A:{kept}\n2. B:{kept}"
    assert (result.finish_reason, result.notes) == ("length", [])


def written(lm, text):
    tokens = lm.tokenizer.encode(text, add_special_tokens=False)
    spellings = [lm.tokenizer.decode([token]) for token in tokens]
    stats = pdecode.Stats(1, len(tokens), 1)
    by_token = {"tokens": tokens, "spellings": spellings, "weight_versions": [0] * len(tokens)}
    return pdecode.Result(text=text, finish_reason="stop", seed=0, stats=stats, **by_token)


@pytest.mark.full
def test_cancelling_ends_the_points_that_have_not_begun(lm, outline):
    outline("1. Eggs\n2. Milk (after 1)\n3. Tea (after 2)")
    core, events = Core(lm, options := pdecode.Options(skeleton=SHORT, **OPTIONS), 4), []
    core.start(core.accept("food", options), Ticket(events.append, True))
    while not events:
        core.step()
    core.cancel()
    assert events[-1].finish_reason == "cancelled" and not core.busy


@pytest.mark.full
@pytest.mark.parametrize("kind, points", [("advice", 3), ("math", 0)])
def test_the_models_word_routes_a_question_in_one_pass(long_folder, outline, monkeypatch, kind, points):
    monkeypatch.setattr(model_router, "kinds", lambda: pdecode.Choice([kind]))
    lm, options = pdecode.load(long_folder), OPTIONS | {"method": pdecode.Autoregressive(), "max_new_tokens": 60}
    routed = generate(lm, "food", skeleton=dataclasses.replace(SHORT, router="model"), **options)
    told = generate(lm, "food", skeleton=SHORT if points else None, **options)
    assert (len(routed.points), routed.tokens) == (points, told.tokens)
    assert routed.stats.forward_passes == told.stats.forward_passes + 1


def test_a_kind_is_known_by_its_first_letter():
    kinds = model_router.kinds().choices
    suited = [kind.strip() for kind in kinds if model_router.is_suited(kind[:2])]
    assert suited == ["advice", "discussion", "hypothesis"] and len({kind[1] for kind in kinds}) == len(kinds)


def test_the_router():
    suited = ["How can I sleep better?", "Give me some ways to save water.", "What if the Moon vanished?"]
    others = [
        "What is the capital of Peru?",
        "What is 12 * 7?",
        "Write a function that sorts a list.",
        "Write a poem about rain.",
    ]
    assert [question for question in suited + others if suits_skeleton(question)] == suited


def test_the_router_on_its_authors_labels():
    rows = tiny.shared_data("skeleton_router.jsonl")
    right = sum(suits_skeleton(row["prompt"]) == row["suits_skeleton"] for row in rows)
    print(right, "of", len(rows))
    assert right >= 0.8 * len(rows)


def test_each_point_equals_its_full_prompt_decoded_alone(lm, outline):
    result = generate(lm, "food {point}", skeleton=SHORT, head=pdecode.certified_head(lm, measure=False), **OPTIONS)
    assert [point.title for point in result.points] == ["Eggs", "Milk", "Tea"]
    for number, point in enumerate(result.points, 1):
        chat = [
            {"role": "user", "content": f"About food {{point}}\n1. Eggs\n2. Milk\n3. Tea\nOn {number}"},
            {"role": "assistant", "content": f"{number}. {point.title}:"},
        ]
        alone = generate(lm, chat, max_new_tokens=10, stop="\n", **OPTIONS | {"seed": row_seed(3, number)})
        assert (point.tokens, point.text) == (alone.tokens, f"{point.title}:{alone.text}")
    assert result.text == "\n".join(f"{number}. {point.text}" for number, point in enumerate(result.points, 1))
    assert result.text == lm.tokenizer.decode(result.tokens, skip_special_tokens=True)


@pytest.mark.full
def test_a_point_does_not_open_with_a_line_break(lm, outline):
    eager = Sampling(logit_bias={lm.tokenizer.encode("\n", add_special_tokens=False)[0]: 100.0})
    result = generate(lm, "food", skeleton=SHORT, **OPTIONS | {"sampling": eager})
    assert [len(point.tokens) for point in result.points] == [2, 2, 2] and result.text.count("\n") == 2


def test_a_title_cannot_go_on_to_explain_itself():
    titles = {"Well-kept tools.": True, "Tools. They": False, "Tools - they": False, "Tools: they": False}
    assert {title: outline_format(2).accepts(f" {title}\n2. Rest") for title in titles} == titles


def test_a_title_that_is_a_sentence_is_not_broken_off():
    title = "Lizards and snakes would spread to the north, where the winters have so far been too cold for them."
    assert outline_format(2).accepts(f" {title}\n2. Rest")


def with_short_lines(lm):
    """A model with random weights seldom ends a line by itself."""
    return Sampling(1.0, logit_bias={lm.tokenizer.encode("\n", add_special_tokens=False)[0]: 4.0})


@pytest.mark.full
def test_the_outline_is_held_to_its_format(lm):
    skeleton = Skeleton("always", point_tokens=2, max_points=10, **PROMPTS)
    result = generate(lm, "food", skeleton=skeleton, max_new_tokens=900, **OPTIONS | {"sampling": with_short_lines(lm)})
    assert len(result.points) >= 2 and all(point.title and ":" not in point.title for point in result.points)


@pytest.mark.parametrize("finish_reason, titles", [("stop", ["Eggs", "Milk", "Tea and"]), ("length", ["Eggs", "Milk"])])
def test_a_title_that_the_outlines_limit_cut_is_left_out(lm, monkeypatch, finish_reason, titles):
    read, dictated = answer.Answer._on_outline, {"text": " Eggs\n2. Milk\n3. Tea and", "finish_reason": finish_reason}
    monkeypatch.setattr(answer.Answer, "_on_outline", lambda self, own: read(self, replace(own, **dictated)))
    assert [point.title for point in generate(lm, "food", skeleton=SHORT, **OPTIONS).points] == titles


def test_an_outlines_numbers_take_no_pass_of_their_own(lm):
    options = {"constraint": outline_format(4), "max_new_tokens": 400, "sampling": with_short_lines(lm), "seed": 3}
    result = generate(lm, "a", method=pdecode.Autoregressive(), **options)
    assert "\n4. " in result.text and result.stats.forward_passes <= len(result.tokens) - 3 * 2


def test_sums_and_programs_are_answered_normally_by_default(lm):
    for question in ("What is 17 * 23?", "Write a Python function that sorts a list."):
        ours, normal = (generate(lm, question, skeleton=x, max_new_tokens=5, **OPTIONS) for x in (Skeleton(), None))
        assert ours.tokens == normal.tokens and "router" in ours.notes[0]
    assert Skeleton().routes("How can I sleep better?")


def test_an_abbreviation_ends_no_sentence():
    assert whole_sentences("It helps. For example, the U.S. Navy has", finished=True) == "It helps."


def test_the_default_prompts_prefill_the_question_once_and_little_for_each_point():
    skeleton = Skeleton()
    asked = fill(skeleton.outline_prompt, question="Q", points=10)
    first, second = (
        fill(skeleton.point_prompt, question="Q", points=10, outline="1. A\n2. B", number=number, point=title)
        for number, title in enumerate("AB", 1)
    )
    assert first == second and first[: len(asked) + 1] == [*asked, {"role": "assistant", "content": "1. A\n2. B"}]


@pytest.mark.full
def test_batch_and_stream_equal_solo(lm, outline):
    skeleton = Skeleton(lambda question: "food" in question, 3, 10, **PROMPTS)
    questions, options = ["food", "2 + 2", "more food"], OPTIONS | {"skeleton": skeleton, "max_new_tokens": 70}
    batch = pdecode.generate_batch(lm, questions, **options)
    for question, result in zip(questions, batch):
        pieces = list(pdecode.stream(lm, question, **options | {"seed": result.seed}))
        assert "".join(piece.text for piece in pieces) == result.text and pieces[-1].result.tokens == result.tokens
        for index, point in enumerate(result.points):
            own = [piece for piece in pieces if piece.point == index]
            assert (
                "".join(p.preview for p in own)
                == "".join(p.text for p in own).lstrip("\n")
                == f"{index + 1}. {point.text}"
            )
    assert [len(result.points) for result in batch] == [3, 0, 3] and "router" in batch[1].notes[0]
    previews = [piece.point for piece in pieces if piece.preview]
    assert previews != sorted(previews)


@pytest.mark.full
def test_the_limit_bounds_the_whole_answer(lm, outline):
    for limit in (1, 10, 19, 25, 30, 45):
        result = generate(lm, "food", skeleton=SHORT, max_new_tokens=limit, **OPTIONS)
        assert 0 < len(result.tokens) <= limit and result.finish_reason == "length"
    assert (
        generate(lm, "food", skeleton=SHORT, stop="2. M", **OPTIONS).text
        == generate(lm, "food", skeleton=SHORT, **OPTIONS).text.partition("2. M")[0]
    )


@pytest.mark.full
def test_one_point_gets_a_normal_answer_that_says_so(lm, outline):
    outline("1. Eggs\n2. Eggs")
    result, normal = (
        generate(lm, "food", skeleton=skeleton, max_new_tokens=30, **OPTIONS) for skeleton in (SHORT, None)
    )
    assert (result.tokens, result.points) == (normal.tokens, []) and "fewer than two" in result.notes[0]
    assert result.stats.forward_passes > normal.stats.forward_passes


@pytest.mark.parametrize("points", [3, *slow(10)])
def test_the_cache_is_one_prefix_plus_the_branches(lm, outline, monkeypatch, points):
    outline("\n".join(f"{n}. P{n}" for n in range(1, points + 1)))
    held, schedule = [], Scheduler.schedule

    def counting(scheduler):
        held.append((len(scheduler.running), len({page for one in scheduler.running for page in one.pages[0]})))
        return schedule(scheduler)

    monkeypatch.setattr(Scheduler, "schedule", counting)
    generate(lm, "q" * 300, skeleton=Skeleton("always", point_tokens=4, **PROMPTS), method=pdecode.Autoregressive())
    rows, pages = max(held)
    assert rows == points and pages <= 400 // 32 + 2 * points


@pytest.mark.full
def test_fixed_examples_are_cached_between_calls(lm, outline):
    skeleton = Skeleton(
        "always",
        max_points=3,
        point_tokens=2,
        outline_prompt=[("user", "x" * 20), ("assistant", "y"), ("user", "{question}")],
        point_prompt=PROMPTS["point_prompt"],
    )
    generate(lm, "a", skeleton=skeleton, **OPTIONS)
    assert generate(lm, "b", skeleton=skeleton, **OPTIONS).stats.cached_tokens > 25
