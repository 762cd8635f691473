"""The terms on which a job began. It keeps them to its end, whatever a later release does for a new job."""

import dataclasses
from typing import Any, NamedTuple

from pdecode.options import Options

VERSION = 3

# Format versions 1 and 2 did not store their terms, so they stand here.
_EARLY_DEFAULTS = {
    "max_new_tokens": 256,
    "min_new_tokens": 0,
    "close_in_time": True,
    "raw": False,
    "logprobs": False,
    "top_logprobs": 0,
    "prompt_logprobs": False,
    "tool_choice": "auto",
    "parallel_tool_calls": True,
}
EARLY_SETTING_COLUMNS = frozenset(
    "seed n max_new_tokens max_tokens max_completion_tokens min_new_tokens min_tokens temperature top_k top_p min_p "
    "repetition_penalty presence_penalty frequency_penalty logit_bias system stop stop_tokens raw thinking "
    "template_args logprobs top_logprobs prompt_logprobs banned bad_words close_in_time schema json_schema "
    "strict_schema regex tools tool_choice parallel_tool_calls best_of sampling constraint grammar infill "
    "stop_token_ids response_format method head skeleton".split()
)


class Terms(NamedTuple):
    version: int  # the format version under which the job began
    defaults: dict[str, Any]  # of the options, for those that a run leaves out
    setting_columns: list[str] | None  # None for a job that has yet to choose them, or whose version implies them
    template_digest: str | None = None  # of the chat template with which it began
    router: str | None = None  # of its skeletons

    @staticmethod
    def of(manifest: dict[str, Any] | None) -> "Terms":
        """Returns the terms in a job's manifest, or today's for a job that has none yet."""
        if manifest is None:
            fields = (field for field in dataclasses.fields(Options) if field.default is not None)
            return Terms(VERSION, {field.name: field.default for field in fields}, None)
        version = int(manifest.get("begun in version") or manifest["version"])
        began = manifest["settings"].get("chat template"), (manifest["settings"].get("skeleton") or {}).get("router")
        if "defaults" in manifest:
            return Terms(version, manifest["defaults"], manifest["setting columns"], *began)
        # A job that had turned closing off need not say so again, now that it is off by default.
        closes = manifest["settings"].get("close_in_time", True)
        return Terms(version, _EARLY_DEFAULTS | {"close_in_time": closes}, None, *began)

    def for_manifest(self) -> dict[str, Any]:
        return {"begun in version": self.version, "defaults": self.defaults, "setting columns": self.setting_columns}
