"""`pdecode.train`. Every step is a function of the seed and its number, so a resumed run ends as an unbroken one."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from pdecode import sharding
from pdecode.errors import DecodingError, SettingError
from pdecode.loading.language_model import LanguageModel, check_loaded
from pdecode.loading.storage import Location, folder_at
from pdecode.models import transformer_of
from pdecode.models.adapter import has_lora
from pdecode.progress import logged_progress_bar
from pdecode.training.blocks import BlockCourse
from pdecode.training.data import Data, Example, own_answers, read_examples
from pdecode.training.drafters import DrafterCourse
from pdecode.training.resume import Checkpoints
from pdecode.training.settings import Training
from pdecode.training.update import Arrays, Course, Record, TrainState, make_evaluation, make_optimiser, make_step

_MOST_HELD_OUT = 64
_ORDER, _NOISE, _VALIDATION = range(3)  # streams of random numbers


@dataclass(frozen=True)
class TrainingResult:
    """What `train` returns.

    Attributes:
        lm: The model, as `load` would return it from the folder.
        history: For each checkpoint, the step with the training and validation figures.
    """

    lm: LanguageModel
    history: list[Record]


def train(
    lm: LanguageModel,
    data: Data,
    out: Location,
    *,
    report: Callable[[Record], None] | None = None,
    encoding: str | None = None,
    **settings: Any,
) -> TrainingResult:
    """Teaches a model set block decoding, or trains a drafter for it. The same call resumes a run that was killed.

    A model that was loaded with an adapter from here is trained on from there. Give that adapter's `rank` and
    `anchored`.

    Args:
        lm: What `load` returns.
        data: A file of rows, or a list of dicts. Each holds `text`; or `prompt`, with or without `completion`; or
            `messages`, with any `tools`, of which the last assistant message is learned with its thought and calls.
        out: A new folder for the adapter or the drafter, or with `rank=0` for the whole model.
        report: Is called with each new entry of the history.
        encoding: The file's, as for `run_batch`.
        **settings: The fields of `Training`.

    Returns:
        The trained model, and its history.

    Raises:
        DataError: A row is bad. It is named by its line before training starts.
        SettingError: A setting is unknown or out of range, or does not suit the model.
        CheckpointError: `out` exists, or belongs to another run.
    """
    if unknown := settings.keys() - {field.name for field in dataclasses.fields(Training)}:
        raise SettingError(f"There is no training setting {min(unknown)!r}; see pdecode.Training.")
    chosen = Training(**settings)
    check_loaded(lm)
    if not transformer_of(lm, "train").config.autoregressive:
        raise SettingError("Training needs a causal model; this one already decodes by diffusion.")
    lm.model.check_has_a_head("Training")
    if chosen.drafter is None:
        BlockCourse.check(lm.model, chosen)
    if report is not None and not callable(report):
        raise SettingError(f"report must be a function, such as print, not {report!r:.80}.")
    (folder := folder_at(out)).check_free()
    checkpoints = Checkpoints(folder)
    examples = read_examples(lm, data, chosen, encoding, checkpoints.first_version)
    if chosen.gated is None and chosen.drafter is None:
        own_answers_only = bool(chosen.rank) and all(example.answer is None for example in examples)
        chosen = dataclasses.replace(chosen, gated=lm.model.gated if has_lora(lm.model) else own_answers_only)
    checkpoints.identify(lm, chosen, examples)

    examples = _answered(lm, examples, chosen, checkpoints)
    lm = lm.replace(model=lm.model.without_draft())
    is_portable = checkpoints.first_version > 2  # An earlier run goes on with the drafter that it began.
    course: Course = (
        DrafterCourse(lm, examples, chosen, is_portable) if chosen.drafter else BlockCourse(lm, examples, chosen)
    )
    trained, history = _optimise(course, examples, chosen, checkpoints, report or (lambda _: None))
    result = TrainingResult(lm.replace(model=course.finished(trained, history)), history)
    with folder.writing() as staging:
        course.write(result.lm, staging, training={"settings": dataclasses.asdict(chosen), "history": history})
    checkpoints.clear()
    return result


def _answered(
    lm: LanguageModel, examples: list[Example], settings: Training, checkpoints: Checkpoints
) -> list[Example]:
    if all(example.answer is not None for example in examples):
        return examples
    if (answers := checkpoints.answers()) is None:
        checkpoints.save_answers(answers := own_answers(lm, examples, settings))
    remaining = iter(answers)
    return [Example(prompt, next(remaining) if answer is None else answer) for prompt, answer in examples]


def _optimise(
    course: Course, examples: list[Example], settings: Training, checkpoints: Checkpoints, report: Callable
) -> tuple[Arrays, list[Record]]:
    def rng(*stream: int) -> np.random.Generator:
        return np.random.default_rng([settings.seed, *stream])

    shuffled = [examples[index] for index in rng(_ORDER).permutation(len(examples))]
    held = min(int(np.ceil(settings.validation * len(examples))), _MOST_HELD_OUT, len(examples) - 1)
    validation, training = shuffled[:held], shuffled[held:]
    order = functools.lru_cache(2)(lambda epoch: rng(_ORDER, epoch + 1).permutation(len(training)))
    rows = settings.batch_size * settings.accumulate

    frozen, trained = course.start()
    progress = TrainState(trained, make_optimiser(course, settings).init(trained))
    everywhere = next(x.sharding for x in trained.values() if x.ndim == 1)
    progress = jax.tree.map(lambda x: x if x.committed else sharding.place(np.asarray(x), everywhere), progress)
    progress, history = checkpoints.restore(progress)
    step, evaluate, recent = make_step(course, settings), make_evaluation(course), []
    done = history[-1]["step"] if history else 0
    with logged_progress_bar() as bar:
        task = bar.add_task("Training", total=settings.steps, completed=done)
        for number in range(done + 1, settings.steps + 1):
            places = (divmod(seen, len(training)) for seen in range((number - 1) * rows, number * rows))
            batch = course.batch([training[order(epoch)[at]] for epoch, at in places], rng(_NOISE, number))
            progress, figures = step(frozen, progress, batch)
            recent.append(np.asarray(figures))
            if not np.isfinite(recent[-1]).all():
                raise DecodingError(f"The loss is not finite at step {number}. Lower the learning rate.")
            bar.update(task, advance=1, description=f"Training, {described(_named(course, recent[-20:]) or {})}")
            if number % settings.save_every == 0 or number == settings.steps:
                batches = (course.batch([example], rng(_VALIDATION, at)) for at, example in enumerate(validation))
                checked = [np.asarray(evaluate(frozen, progress.trained, batch)) for batch in batches]
                means = {"training": _named(course, recent), "validation": _named(course, checked)}
                history.append({"step": number, **means})
                recent = []
                checkpoints.save(progress, history)
                report(history[-1])
    return progress.trained, history


def _named(course: Course, figures: list[np.ndarray]) -> dict[str, float] | None:
    means = (round(float(np.mean(part, dtype=np.float64)), 5) for part in zip(*figures))
    return dict(zip(course.figures, means)) or None


def described(figures: dict[str, float]) -> str:
    if "masked" in figures:
        return "loss {next_token:.3f} next-token, {masked:.3f} masked".format(**figures)
    return "loss {loss:.3f}, first guess {agreement:.1%}, accepted length {accepted_length:.2f}".format(**figures)
