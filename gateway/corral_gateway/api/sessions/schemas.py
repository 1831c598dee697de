"""What the chat routes take and give."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

TITLE_CHARACTERS = 200
PAGE_SIZE = 50
MAX_PAGE_SIZE = 200


def _storable(text: str) -> str:
    if "\x00" in text:
        raise ValueError("text cannot hold the NUL character")
    return text


Text = Annotated[str, AfterValidator(_storable)]


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _Prompt(_Request):
    input: Text = Field(min_length=1, description="What the user says.")
    stream: bool = Field(
        default=False, description="Answer in server-sent events: any `delta`s, then one `result` or `error`."
    )
    model: Text | None = Field(
        default=None,
        min_length=1,
        description="Without it: the chat's own, else the default route, else `--default-model`, "
        "else a chat model of the pool.",
    )


class ChatRequest(_Prompt):
    session_id: Text | None = Field(
        default=None, description="The chat to go on with. Without it, a new one."
    )
    system: Text | None = Field(default=None, description="The system prompt, kept for later turns.")


class AgentRequest(_Prompt):
    max_steps: int | None = Field(default=None, ge=1, description="Lowers the route's `agent.maxSteps`.")


class NoFields(_Request):
    pass


class SessionPatch(_Request):
    title: Text = Field(min_length=1, max_length=TITLE_CHARACTERS, description="The new title.")


class Context(BaseModel):
    """How full the model's context is."""

    tokens: int = Field(description="The last turn's prompt and answer. After a compaction, an estimate.")
    limit: int = Field(description="The context that the model runs with, in tokens.")
    percent: float = Field(description="`tokens` as a share of `limit`.")
    compactions: int = Field(description="How often older turns have been summarised.")


class Usage(BaseModel):
    """Summed over the model calls that the request took, compaction included."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class _Answer(BaseModel):
    output: str = Field(description="The model's answer.")
    model: str = Field(description="The model or route that answered.")
    usage: Usage
    done_reason: Literal["stop", "length"] = Field(
        description="`length` if the answer was stopped by the end of the context or by `num_predict`."
    )


class ChatResult(_Answer):
    session_id: str = Field(description="Send it with the next turn.")
    title: str
    context: Context


class AgentStep(BaseModel):
    tool: str
    arguments: dict[str, Any]
    result: str = Field(description="What the model was told, also when the tool failed.")


class AgentResult(_Answer):
    steps: list[AgentStep] = Field(description="The tool calls, in order.")


class Delta(BaseModel):
    """The data of a `delta` event."""

    text: str = Field(description="The next part of the answer.")


class SessionMessage(BaseModel):
    role: Literal["user", "assistant", "tool"]
    content: str
    tool_calls: list[dict[str, Any]] = Field(default=[], description="An assistant's, as Ollama writes them.")
    tool_name: str = Field(default="", description="The tool whose result this is.")


class SessionHead(BaseModel):
    session_id: str
    title: str
    model: str
    context: Context
    created_at: str = Field(description="UTC.", json_schema_extra={"format": "date-time"})
    updated_at: str = Field(description="UTC.", json_schema_extra={"format": "date-time"})


class Session(SessionHead):
    system: str = Field(description="The chat's system prompt, if it has one.")
    summary: str = Field(description="What the model reads in place of the compacted messages.")
    messages: list[SessionMessage] = Field(description="The whole transcript, compacted messages included.")


class SessionPage(BaseModel):
    sessions: list[SessionHead] = Field(description="Newest first.")
    next_cursor: str | None = Field(description="Send it as `cursor` for the next page. Null on the last.")


class ServerCounts(BaseModel):
    up: int
    total: int


class Health(BaseModel):
    status: Literal["ok", "degraded", "down"] = Field(
        description="`degraded` if a server or the chat store fails, or all servers drain; "
        "`down`, with 503, if no server is up and no request would start one."
    )
    version: str = Field(description="Corral's version.")
    servers: ServerCounts
    models: int = Field(description="How many models and routes the caller may use.")
    store_problem: str | None = Field(
        None,
        exclude_if=lambda problem: problem is None,
        description="Why chats fail. Absent while they work.",
    )
