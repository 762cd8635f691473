"""A family is a reader of its config, and a table of what its checkpoints call each array."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pdecode.loading.families.keys import Json
from pdecode.models import ModelConfig, unquantized_arrays

Names = Mapping[str, str]


class Source(NamedTuple):
    """Where a pdecode array lies in a Hugging Face checkpoint.

    A tensor's outputs fall into equal blocks, and the array has the same `rows` of each.
    """

    tensors: tuple[str, ...]  # one, or one for each expert
    shape: tuple[int, ...]  # of each, with its outputs before its inputs
    transposed: bool  # whether they are stored the other way round
    stacked: bool  # whether the first axis counts experts
    blocks: int
    rows: slice

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-2], self.shape[-1], self.shape[-2]) if self.transposed else self.shape

    @property
    def is_whole(self) -> bool:
        """Whether each tensor is rows of the array as it stands."""
        return not (self.transposed or self.stacked) and self.rows == slice(0, self.shape[0] // self.blocks)

    def own(self, whole: np.ndarray) -> np.ndarray:
        """Returns this array's rows of anything that has one for each output of the tensor."""
        whole = whole if self.stacked else whole[None]
        rest = whole.shape[2:]
        return whole.reshape(len(whole), self.blocks, -1, *rest)[:, :, self.rows].reshape(-1, *rest)

    def of_stored(self, tensor: np.ndarray) -> np.ndarray:
        return self.own(tensor.mT if self.transposed else tensor)

    def written(self, parts: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """Returns the tensors, from all the arrays that lie in them, in the order of their rows."""
        blocks = len(self.tensors) * (self.shape[0] if self.stacked else 1) * self.blocks
        by_block = [part.reshape(blocks, -1, *part.shape[1:]) for part in parts]
        whole = np.concatenate(by_block, 1).reshape(-1, *self.shape)
        return {name: np.ascontiguousarray(x.mT if self.transposed else x) for name, x in zip(self.tensors, whole)}


@dataclass(frozen=True)
class Family:
    """Its tables go from pdecode's name for a module, or for one array, to the checkpoint's.

    Arrays that share a tensor stand in the order of their rows. {expert} and {layer} are numbers, and a name that
    begins with / takes no prefix.
    """

    read: Callable[[Json], ModelConfig]
    names: Names
    prefixes: tuple[str, ...] = ("model.", "model.language_model.", "language_model.model.", "")  # the first is written
    heads: tuple[str, ...] = ("lm_head", "language_model.lm_head")
    expert_names: tuple[Names, ...] = ({},)  # each form in which they are stored; the first is written
    stored_experts: Mapping[int, Names] = field(default_factory=dict)  # the form that each layer has in a checkpoint
    recurrent_names: Names = field(default_factory=dict)  # for the layers that have a state
    transposed: str = "(?!)"  # a pattern for the tensors that are stored [in, out]
    blocks: Mapping[str, Callable] = field(default_factory=dict)  # for tensors whose arrays alternate: how many times
    tokenizer: str = "AutoTokenizer"  # a class of transformers, in place of one that ships with the checkpoint
    own_code: bool = False  # transformers runs it only with code from the checkpoint
    architecture: str | None = None  # transformers' class, for a family that multimodal checkpoints wrap

    @property
    def vocabulary_tensors(self) -> tuple[str, str]:
        """The embedding's and the head's."""
        return self.tensor("embedding.weight")[0], self.tensor("head.weight")[0]

    def as_stored_in(self, tensors: Collection[str]) -> "Family":
        """Returns the family with the prefix, the head and each layer's form of experts that a checkpoint has."""

        def first(options: tuple[str, ...], found: Callable[[str], bool]) -> tuple[str, ...]:
            return (*filter(found, options), *options)

        def is_used(prefix: str) -> bool:
            return any(f"{prefix}{self.names[part]}.weight" in tensors for part in ("embedding", "final_norm"))

        prefixes, forms = first(self.prefixes, is_used), dict[int, Names]()
        for form in filter(None, reversed(self.expert_names)):
            down = form.get("experts.down.weight", form.get("experts.down", "")).format(expert=0)
            pattern = re.compile(rf"{re.escape(prefixes[0] + self.names['layers'])}\.(\d+)\.{re.escape(down)}")
            forms |= {int(found[1]): form for name in tensors if (found := pattern.match(name))}
        heads = first(self.heads, lambda head: any(name.startswith(f"{head}.") for name in tensors))
        return dataclasses.replace(self, prefixes=prefixes, heads=heads, stored_experts=forms)

    def tensor(self, name: str, recurrent_layers: Collection[int] = ()) -> tuple[str, int]:
        """Returns the name of the tensor that holds an array, and the array's place in the table."""
        ends = {"head": f"/{self.heads[0]}", "classifier": "/score.weight"}
        table, before, layer = {**ends, **self.names}, self.prefixes[0], ""
        if name.startswith("layers."):
            _, layer, name = name.split(".", 2)
            experts = self.stored_experts.get(int(layer), self.expert_names[0])
            own = {**experts, **(self.recurrent_names if int(layer) in recurrent_layers else {})}
            table, before = {**own, **table, **own}, f"{before}{table['layers']}.{layer}."
        module, _, kind = name.rpartition(".")
        key, theirs = (name, table[name]) if name in table else (module, f"{table[module]}.{kind}")
        theirs = theirs.replace("{layer}", layer)
        return theirs[1:] if theirs.startswith("/") else before + theirs, list(table).index(key)

    def sources(self, plan: Any) -> dict[str, Source]:
        """Returns the source of each array of a model or a drafter that has no values and no adapter."""
        config, arrays, sharing, sources = plan.config, unquantized_arrays(plan), defaultdict(list), {}
        for name in arrays:
            tensor, place = self.tensor(name, config.recurrence.layers)
            sharing[tensor].append((place, name))
        for tensor, placed in sharing.items():
            names = [name for _, name in sorted(placed)]
            of_experts = ".experts." in names[0] and ".router." not in names[0]
            count, stacked = config.moe.num_experts if of_experts else 1, of_experts and "{expert}" not in tensor
            tensors = tuple(dict.fromkeys(tensor.format(expert=index) for index in range(count)))
            blocks = next((count_of(config) for part, count_of in self.blocks.items() if part in tensor), 1)
            ends = np.cumsum([0] + [arrays[name].shape[0] // count // blocks for name in names]).tolist()
            shape = (*[count] * stacked, blocks * ends[-1], *arrays[names[0]].shape[1:])
            for name, rows in zip(names, map(slice, ends, ends[1:])):
                sources[name] = Source(tensors, shape, bool(re.search(self.transposed, tensor)), stacked, blocks, rows)
        return sources
