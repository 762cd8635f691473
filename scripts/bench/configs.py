"""Real configurations, without their weights: which are taken, and why each of the others is refused."""

import argparse
import collections
import dataclasses
import re
from pathlib import Path
from typing import Any

import report
import torch
import transformers

import pdecode
from pdecode.devices import Device
from pdecode.loading.families import family_of
from pdecode.loading.judging import Judged, judge_model
from pdecode.loading.storage import choose_storage
from pdecode.loading.tensors import Tensor
from pdecode.loading.weights import match_model


def tensors_of(hf: dict[str, Any]) -> dict[str, Tensor]:
    """Returns the names and shapes that transformers gives this model, unquantised, with no memory behind them."""
    config = transformers.AutoConfig.for_model(**{key: x for key, x in hf.items() if key != "quantization_config"})
    with torch.device("meta"):
        model = getattr(transformers, hf["architectures"][0])(config)
    shapes = {name: tuple(x.shape) for name, x in model.state_dict().items() if name not in model.all_tied_weights_keys}
    return {name: Tensor(shape, "bfloat16", NotImplemented) for name, shape in shapes.items()}


def fit_of(judged: Judged) -> str:
    try:
        match_model(family_of(judged.hf), judged.plan.config, tensors_of(judged.hf), None)
    except pdecode.CheckpointError as error:
        return f"WRONG: it is taken, but transformers' tensors do not fit. {error}"
    return "taken, and transformers' tensors fit"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with a folder for each model, which holds its config.json")
    boundless = dataclasses.replace(Device.default(), memory=None)  # so that no model is refused for its size
    storage, models = choose_storage("auto", "auto", "auto", None, boundless), collections.defaultdict(list)
    for folder in sorted(parser.parse_args().folder.iterdir()):
        try:
            outcome = fit_of(judge_model(folder, storage))
        except pdecode.PdecodeError as error:
            outcome = re.split(r"\. ", str(error))[0]
        models[outcome].append(folder.name)
    rows = [(outcome, len(names), ", ".join(names)) for outcome, names in sorted(models.items())]
    report.print_table(["Outcome", "Count", f"Of {sum(map(len, models.values()))} models"], rows)


if __name__ == "__main__":
    main()
