"""Ollama's model options (its `api.Options`). Ollama skips a name it does not know; we refuse it."""

from typing import Annotated

from pydantic import BeforeValidator, ConfigDict, Field

from corral_pool.resources.base import Count, Size, Spec, whole

_EXACT = 2**53 - 1  # Ollama reads every number as a float first
_Integer = Annotated[int, Field(ge=-_EXACT, le=_EXACT), BeforeValidator(whole)]
_Number = Annotated[float, Field(ge=-1_000_000, le=1_000_000, allow_inf_nan=False)]


class OptionsSpec(Spec):
    model_config = ConfigDict(alias_generator=str)  # Ollama's own spelling

    num_ctx: Size | None = None
    """The context window, in tokens."""
    num_batch: Size | None = None
    """How many prompt tokens are processed at once."""
    num_gpu: _Integer | None = None
    """How many layers go on GPUs. -1 lets Ollama choose."""
    main_gpu: Count | None = None
    """The index of the main GPU."""
    use_mmap: bool | None = None
    """Whether the weights are mapped into memory instead of read."""
    num_thread: Count | None = None
    """How many CPU threads compute. 0 lets Ollama choose."""
    num_keep: _Integer | None = None
    """How many opening tokens stay when the context is full."""
    seed: _Integer | None = None
    """The seed for sampling. -1 is random."""
    num_predict: _Integer | None = None
    """The most tokens in an answer. -1 is no limit."""
    top_k: _Integer | None = None
    """Sample from this many of the likeliest tokens."""
    top_p: _Number | None = None
    """Sample from the likeliest tokens whose probabilities add up to this."""
    min_p: _Number | None = None
    """Leave out tokens below this fraction of the likeliest one's probability."""
    typical_p: _Number | None = None
    """The threshold for locally typical sampling."""
    repeat_last_n: _Integer | None = None
    """How many recent tokens the penalties look at."""
    temperature: _Number | None = None
    """How random the sampling is. 0 always takes the likeliest token."""
    repeat_penalty: _Number | None = None
    """The factor against repeated tokens."""
    presence_penalty: _Number | None = None
    """The penalty on a token that has appeared."""
    frequency_penalty: _Number | None = None
    """The penalty on a token for each time it has appeared."""
    stop: Annotated[list[str], Field(max_length=64)] | None = None
    """Texts that end the answer."""
