"""`pdecode.train`. Every step is a function of the seed and its number, so a resumed run ends as an unbroken one."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pdecode.checks import check_integer
from pdecode.errors import DecodingError, SettingError
from pdecode.loading.language_model import LanguageModel, check_loaded
from pdecode.loading.places import Folder, Location, folder_at
from pdecode.loading.save import write_adapter, write_model
from pdecode.models import Transformer, sharding
from pdecode.models.adapter import has_lora
from pdecode.models.blueprint import with_arrays
from pdecode.progress import progress_bar
from pdecode.training.data import Data, Example, own_answers, read_examples
from pdecode.training.objective import Noiser
from pdecode.training.resume import Checkpoints
from pdecode.training.settings import Training
from pdecode.training.update import Arrays, Progress, evaluate, make_optimiser, make_step, split_model

_MOST_HELD_OUT = 64
_ORDER, _NOISE, _VALIDATION = range(3)  # streams of random numbers

Record = dict[str, Any]


@dataclass(frozen=True)
class TrainingResult:
    lm: LanguageModel  # as `load` would return it from the folder
    history: list[Record]  # at each checkpoint: the step, and the training and validation losses


def train(
    lm: LanguageModel,
    data: Data,
    out: Location,
    *,
    report: Callable[[Record], None] | None = None,
    encoding: str | None = None,
    **settings: Any,
) -> TrainingResult:
    """Trains on a file of rows, or a list of dicts, and writes an adapter to `out`; with `rank=0`, a whole model.

    The settings are the fields of `Training`. The same call resumes a run that was killed. `report` is called with
    each new entry of the history.
    """
    if unknown := settings.keys() - {field.name for field in dataclasses.fields(Training)}:
        raise SettingError(f"There is no training setting {min(unknown)!r}; see pdecode.Training.")
    chosen = Training(**settings)
    check_loaded(lm)
    _check_model(lm.model, chosen)
    if report is not None and not callable(report):
        raise SettingError(f"report must be a function, such as print, not {report!r:.80}.")
    (folder := folder_at(out)).check_free()
    checkpoints = Checkpoints(folder)
    examples = read_examples(lm, data, chosen, encoding, checkpoints.first_version)
    if chosen.gated is None:
        chosen = dataclasses.replace(chosen, gated=bool(chosen.rank) and all(e.answer is None for e in examples))
    checkpoints.run = _digest(lm, chosen, examples)

    examples = _answered(lm, examples, chosen, checkpoints)
    trained, history = _optimise(lm.model, examples, chosen, checkpoints, report or (lambda _: None))
    result = TrainingResult(lm.replace(model=_finished(lm.model, trained, chosen)), history)
    _write(result, chosen, folder)
    checkpoints.clear()
    return result


def _check_model(model: Transformer, settings: Training) -> None:
    if not model.config.causal:
        raise SettingError("Set block training needs a causal model; this one already decodes by masked diffusion.")
    if has_lora(model):
        raise SettingError("This model already has an adapter. Train from the base model.")
    if model.embedding.scale is not None and not settings.rank:
        raise SettingError("int8 weights cannot be trained. Use a LoRA, or load the full weights.")
    if settings.mask_token is not None:
        check_integer("mask_token", settings.mask_token, 0, model.config.vocab - 1)


def _digest(lm: LanguageModel, settings: Training, examples: list[Example]) -> str:
    """Of what decides the result. Some stored runs lack `anchored`, so it counts only where it is set."""
    decisive = repr((lm.identity, dataclasses.replace(settings, remat=False, save_every=1), examples))
    return hashlib.sha256(decisive.replace(", anchored=False", "").encode()).hexdigest()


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
    model: Transformer, examples: list[Example], settings: Training, checkpoints: Checkpoints, report: Callable
) -> tuple[Arrays, list[Record]]:
    def rng(*stream: int) -> np.random.Generator:
        return np.random.default_rng([settings.seed, *stream])

    noiser = Noiser(examples, settings, model.config.end_tokens)
    shuffled = [examples[index] for index in rng(_ORDER).permutation(len(examples))]
    held = min(int(np.ceil(settings.validation * len(examples))), _MOST_HELD_OUT, len(examples) - 1)
    validation, training = shuffled[:held], shuffled[held:]
    order = functools.lru_cache(2)(lambda epoch: rng(_ORDER, epoch + 1).permutation(len(training)))
    rows = settings.batch_size * settings.accumulate

    frozen, trained = split_model(model, settings)
    progress = Progress(trained, make_optimiser(settings).init(trained))
    everywhere = model.final_norm.weight.sharding
    progress = jax.tree.map(lambda x: x if x.ndim else sharding.place(np.asarray(x), everywhere), progress)
    progress, history = checkpoints.restore(progress)
    step, recent = make_step(settings), []
    done = history[-1]["step"] if history else 0
    with progress_bar() as bar:
        task = bar.add_task("Training", total=settings.steps, completed=done)
        for number in range(done + 1, settings.steps + 1):
            places = (divmod(seen, len(training)) for seen in range((number - 1) * rows, number * rows))
            batch = noiser.batch([training[order(epoch)[at]] for epoch, at in places], rng(_NOISE, number))
            progress, both = step(frozen, progress, batch)
            recent.append(np.asarray(both))
            if not np.isfinite(recent[-1]).all():
                raise DecodingError(f"The loss is not finite at step {number}. Lower the learning rate.")
            bar.update(task, advance=1, description=f"Training, loss {np.mean(recent[-20:], 0).sum():.3f}")
            if number % settings.save_every == 0 or number == settings.steps:
                batches = (noiser.batch([example], rng(_VALIDATION, at)) for at, example in enumerate(validation))
                checked = [np.asarray(evaluate(frozen, progress.trained, batch)) for batch in batches]
                history.append({"step": number, "training": _named(recent), "validation": _named(checked)})
                recent = []
                checkpoints.save(progress, history)
                report(history[-1])
    return progress.trained, history


def _named(losses: list[np.ndarray]) -> dict[str, float] | None:
    if not losses:
        return None
    next_token, masked = (round(float(np.mean(part, dtype=np.float64)), 5) for part in zip(*losses))
    return {"next_token": next_token, "masked": masked}


def _finished(model: Transformer, trained: Arrays, settings: Training) -> Transformer:
    """LoRAs are kept in bfloat16, which halves what is stored and what each pass reads."""
    plan = settings.adaptation().attach(model)
    return with_arrays(plan, {name: x.astype(jnp.bfloat16) if ".lora." in name else x for name, x in trained.items()})


def _write(result: TrainingResult, settings: Training, out: Folder) -> None:
    write = write_adapter if settings.rank else write_model
    with out.writing() as staging:
        write(result.lm, staging, training={"settings": dataclasses.asdict(settings), "history": result.history})
