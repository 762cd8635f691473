"""Ray Data drives one engine on each worker: `python examples/ray_data.py prompts.parquet answers --workers 4`.

Ray deals out the rows, and runs a dead worker's again. The input needs an `id` and a `prompt` column. It joins the
cluster that `RAY_ADDRESS` names. Without one, it starts a Ray that keeps to this machine.
"""

import argparse
import contextlib
import hashlib
import os
import site
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
if not os.environ.get("RAY_ADDRESS"):
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # or Ray trades 127.0.0.1 for the machine's own address

import pyarrow
import ray

import pdecode

ANSWER = pyarrow.schema({"text": pyarrow.string(), "finish_reason": pyarrow.string(), "error": pyarrow.string()})


class Answerer:
    def __init__(self, model: str, batch_size: int, **options) -> None:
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


@contextlib.contextmanager
def connected(workers: int) -> Iterator[None]:
    """Joins the cluster, or starts a Ray on the loopback address, for as long as the body runs."""
    with tempfile.TemporaryDirectory() as scratch:
        if os.environ.get("RAY_ADDRESS"):
            ray.init()
        else:
            # Unless its home has this file, Ray asks the clouds' metadata addresses where it is, even with its usage
            # statistics off. Only its own servers get that home.
            Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
            token = os.environ.get("RAY_AUTH_TOKEN_PATH", f"{scratch}/.ray/auth_token")  # where Ray will put it
            for_workers = {"env_vars": {"HOME": str(Path.home()), "RAY_AUTH_TOKEN_PATH": token}}
            with mock.patch.dict(os.environ, HOME=scratch, PYTHONUSERBASE=site.getuserbase()):
                ray.init(
                    "local",
                    num_cpus=max(os.cpu_count() or 1, workers + 2),  # reading and writing need some too
                    include_dashboard=False,
                    runtime_env=for_workers,
                    _node_ip_address="127.0.0.1",
                    _temp_dir=scratch,
                )
        try:
            yield
        finally:
            ray.shutdown()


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
    with connected(flags.workers):
        answer_all(flags, worker)


def answer_all(flags: argparse.Namespace, worker: type) -> None:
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
