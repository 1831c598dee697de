"""The body of `GET /status`: the operator's report, and all that changes by the second."""

from typing import Literal

from pydantic import BaseModel, Field

from corral_pool.report import Report, ServerReport

MOST_LISTED = 100  # of the running requests, and of the latest
MOST_SLOW = 3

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


class _Request(BaseModel, from_attributes=True):
    id: str
    caller: str
    client_id: str = ""
    team: str = ""
    user: str | None = None
    replica: str = ""


class RunningStatus(_Request):
    model: str
    phase: str
    server: str
    age_ms: int


class RequestStatus(_Request):
    time: float
    status: int
    error: str = ""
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
    server_ms: int | None = None
    first_token_ms: int | None
    total_ms: int


class Question(BaseModel):
    """What one replica asks of the others. Two releases read it during an upgrade, as they do the answer."""

    find: str = ""


class StepTotals(BaseModel, from_attributes=True):
    output_tokens: float
    first_tokens: int
    first_token_ms: int
    worst_first_token_ms: int


class ReplicaActivity(BaseModel):
    """What one replica has seen, in a form that adds up. It is the answer to a `Question`."""

    host: str
    port: int
    problems: list[str]
    queues: list[QueueStatus]
    callers: list[CallerStatus]
    steps: list[StepTotals]  # oldest first
    failures: int
    slowest: list[RequestStatus]
    running: list[RunningStatus]
    running_count: int
    latest: list[RequestStatus]


class Activity(BaseModel):
    """What the replicas have seen together."""

    replicas: list[str] = Field(default=[])  # those that answered
    problems: list[str]  # worst first
    queues: list[QueueStatus]  # those in which requests wait
    # These three cover the last five minutes.
    callers: list[CallerStatus]  # most tokens first
    plots: Plots
    slowest: list[RequestStatus]
    # These three are of the requests that match `find`.
    running: list[RunningStatus] = Field(default=[])  # oldest first
    running_count: int = 0
    latest: list[RequestStatus]  # newest first


class Status(Report, Activity):
    replica: str  # the one that was asked
    whole_pool: bool = False
    coverage: str = "Only this replica is shown"
    servers: list[ServerStatus]  # type: ignore[assignment]  # worst first
    gaps: list[ModelGap] = Field(default=[])  # a default, as `corral status` may read an older gateway
