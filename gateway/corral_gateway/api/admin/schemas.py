"""The body of `GET /status`: the operator's report, and all that changes by the second."""

from typing import Literal

from pydantic import BaseModel, Field

from corral_pool.report import Report, ServerReport

# A server's states, worst first. `asleep` is down, on an optional endpoint.
State = Literal["down", "degraded", "probing", "draining", "asleep", "up"]
# Where a number comes from. `assumed` is what Corral takes for that kind of model or server.
Source = Literal["declared", "learned", "assumed"]


class Slots(BaseModel):
    model: str
    busy: int
    total: int
    loading: bool
    # These have defaults, as `corral status` may read an older gateway. The last two are always learned.
    total_source: Source | None = None
    slowdown: float | None = None  # the share that each further request adds to the time of the others
    prompts_kept: int | None = None


class ServerStatus(ServerReport):
    state: State
    slots: list[Slots]  # busiest first
    models_fit: int | None = None  # at once; None until that is known
    models_fit_source: Source | None = None


class ModelGap(BaseModel):
    model: str
    servers: list[str]  # those that lack it, as endpoint/server
    command: str  # that fills them


class QueueStatus(BaseModel):
    name: str
    waiting: int
    limit: int
    longest_wait_ms: int


class CallerStatus(BaseModel):
    name: str
    requests: int  # those that ended
    tokens: int
    waiting: int  # for a slot, now


class Plots(BaseModel):
    """The plotted series. Each has one value for each step, oldest first."""

    step_seconds: int
    tokens_per_second: list[float]
    mean_first_token_ms: list[int | None]
    worst_first_token_ms: list[int | None]


class ResumeStatus(BaseModel, from_attributes=True):
    outcome: str
    source: str
    target: str  # empty if the stream did not go on
    pause_ms: int
    why_not: str


class RequestStatus(BaseModel, from_attributes=True):
    time: float
    id: str
    caller: str
    status: int
    refusal: str
    route: str
    model: str
    unknown_model: str = ""  # a default, as `corral status` may read an older gateway
    endpoint: str
    server: str
    reason: str
    attempts: int
    resumes: list[ResumeStatus] = []  # a default for the same reason
    prompt_tokens: int
    completion_tokens: int
    estimated: bool
    wait_ms: int
    load_ms: int | None
    prompt_ms: int | None
    output_ms: int | None
    first_token_ms: int | None
    total_ms: int


class Status(Report):
    replica: str
    problems: list[str]  # worst first
    servers: list[ServerStatus]  # type: ignore[assignment]  # worst first
    gaps: list[ModelGap] = Field(default=[])  # a default, as `corral status` may read an older gateway
    queues: list[QueueStatus]  # those in which requests wait
    # These three cover the last five minutes.
    callers: list[CallerStatus]  # most tokens first
    plots: Plots
    slowest: list[RequestStatus]
    latest: list[RequestStatus]  # newest first
