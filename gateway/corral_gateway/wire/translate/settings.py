"""Translating `options`, `format`, `think` and `logprobs` into fields of an OpenAI request."""

from typing import Any

import msgspec

from corral_gateway.errors import GatewayError
from corral_gateway.wire.body import Fields, get
from corral_gateway.wire.dialect import Destination

# Few servers know a level above high.
_EFFORTS = {"low": "low", "medium": "medium", "high": "high", "max": "high"}
_MOST_LOGPROBS = 20


class _Sampling(msgspec.Struct, omit_defaults=True):
    """Ollama's sampling options. The others say how to load a model, which such a server has settled."""

    num_predict: float | None = None
    seed: int | float | None = None
    top_k: float | None = None
    repeat_last_n: float | None = None
    temperature: float | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop: list[str] | None = None


def sampling(fields: Fields, to: Destination) -> Fields:
    options = (get(fields, "options", dict[str, Any]) or {}) | to.options
    try:
        out: Fields = msgspec.to_builtins(msgspec.convert(options, _Sampling))
    except msgspec.ValidationError as error:
        raise GatewayError(400, f"invalid field 'options': {error}") from None
    for name in out.keys() & {"num_predict", "seed", "top_k", "repeat_last_n"}:
        out[name] = int(out[name])
    if (longest := out.pop("num_predict", 0)) > 0:
        out["max_tokens"] = longest
    if out.get("seed") == -1:  # Ollama's word for a random one
        del out["seed"]
    if "repeat_penalty" in out:
        out["repetition_penalty"] = out["repeat_penalty"]  # vLLM's name
    return out


def response_format(fields: Fields) -> Fields:
    wanted = get(fields, "format", object)
    if wanted in (None, ""):
        return {}
    if wanted in ("json", {}):
        # llama.cpp lets plain text through for json_object, and for an empty schema.
        wanted = {"type": "object", "additionalProperties": True}
    if not isinstance(wanted, dict):
        raise GatewayError(400, "invalid field 'format': expected \"json\" or a JSON Schema object")
    schema = {"name": "response", "schema": wanted}
    return {"response_format": {"type": "json_schema", "json_schema": schema}}


def reasoning(fields: Fields, to: Destination) -> Fields:
    think = get(fields, "think", object)
    if think is None:
        return {}
    if isinstance(think, bool):
        effort = to.think_level if think else "none"
    elif isinstance(think, str) and think in _EFFORTS:
        effort = _EFFORTS[think]
    else:
        raise GatewayError(
            400, f"invalid field 'think': expected true, false or one of {', '.join(_EFFORTS)}"
        )
    # llama.cpp ignores reasoning_effort, and leaves the choice to the model's template.
    template: Fields = {"enable_thinking": bool(think)} | ({"reasoning_effort": effort} if think else {})
    return {"reasoning_effort": effort, "chat_template_kwargs": template}


def top_logprobs(fields: Fields) -> int | None:
    """How many alternatives to give for each token; None if the client wants no logprobs."""
    count = get(fields, "top_logprobs", int) or 0
    if not 0 <= count <= _MOST_LOGPROBS:
        raise GatewayError(400, f"top_logprobs must be between 0 and {_MOST_LOGPROBS}")
    return count if get(fields, "logprobs", bool) else None
