"""Ray Data drives one engine on each worker: `python examples/ray_data.py prompts.parquet answers --workers 4`.

Ray deals out the rows, and runs a dead worker's again. The input needs an `id` and a `prompt` column.
"""

import argparse
import hashlib

import pyarrow
import ray

import pdecode

ANSWER = pyarrow.schema({"text": pyarrow.string(), "finish_reason": pyarrow.string(), "error": pyarrow.string()})


class Answerer:
    def __init__(self, model: str, batch_size: int, **options) -> None:
        pdecode.enable_compilation_cache()
        self.engine, self.options = pdecode.Engine(pdecode.load(model), batch_size), options

    def __call__(self, rows: pyarrow.Table) -> pyarrow.Table:
        requests = [self.submit(row) for row in rows.select(["id", "prompt"]).to_pylist()]
        answers = pyarrow.Table.from_pylist([self.answer(request) for request in requests], ANSWER)
        return pyarrow.Table.from_arrays([*rows.columns, *answers.columns], [*rows.column_names, *ANSWER.names])

    def submit(self, row: dict) -> pdecode.Request | pdecode.PdecodeError:
        """The seed is the row's own, so its answer is the same on any worker and at any attempt."""
        seed = int.from_bytes(hashlib.sha256(str(row["id"]).encode()).digest()[:8])
        try:
            return self.engine.submit(row["prompt"], seed=seed, **self.options)
        except pdecode.PdecodeError as error:
            return error

    def answer(self, request: pdecode.Request | pdecode.PdecodeError) -> dict:
        if isinstance(request, pdecode.PdecodeError):
            return {"finish_reason": "error", "error": str(request)}
        result = request.result()
        return {"text": result.text, "finish_reason": result.finish_reason}


def main(arguments: list[str] | None = None, worker: type = Answerer) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="Parquet files")
    parser.add_argument("output", help="a folder or URL that all workers can reach")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--gpus", type=int, default=0, help="for each worker")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--temperature", type=float, default=0.7)
    flags = parser.parse_args(arguments)

    options = {"max_new_tokens": flags.max_new_tokens, "sampling": pdecode.Sampling(flags.temperature)}
    rows = ray.data.read_parquet(flags.source).repartition(target_num_rows_per_block=4 * flags.batch_size)
    answers = rows.map_batches(
        worker,
        fn_constructor_args=(flags.model, flags.batch_size),
        fn_constructor_kwargs=options,
        batch_size=4 * flags.batch_size,  # more than the engine's rows, so that it refills them
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=flags.workers),
        num_gpus=flags.gpus,
    )
    answers.write_parquet(flags.output)


if __name__ == "__main__":
    main()
