"""Turns, compactions and agent runs. Each stores once, at its end, so a failed one changes nothing."""

from dataclasses import asdict, replace
from typing import Any

from corral_gateway.api.agent.completion import OnText
from corral_gateway.api.sessions import views
from corral_gateway.api.sessions.chat_model import ChatModels, from_wire
from corral_gateway.api.sessions.conversation import Conversation
from corral_gateway.api.sessions.records import Chat, Message, new_id
from corral_gateway.api.sessions.schemas import (
    AgentRequest,
    AgentResult,
    AgentStep,
    ChatRequest,
    ChatResult,
    Session,
)
from corral_gateway.api.sessions.store import Store
from corral_gateway.api.sessions.titles import title_of
from corral_gateway.http.exchange import HttpExchange

_CHANGING = ("model", "system", "summary", "summarised", "tokens", "limit", "compactions")


async def take_turn(
    models: ChatModels, store: Store, exchange: HttpExchange, request: ChatRequest, on_text: OnText | None
) -> ChatResult:
    owner = exchange.caller.name

    async def answer(chat: Chat, history: list[Message]) -> tuple[Chat, list[Message], ChatResult]:
        chat_model = await models.open(exchange, request.model or chat.model)
        chat = chat if request.system is None else replace(chat, system=request.system)
        conversation = Conversation(chat_model, chat, history)
        run = await conversation.answer(request.input, on_text)
        result = ChatResult(
            session_id=chat.id,
            title=chat.title,
            output=run.output,
            context=views.context(conversation.chat),
            model=chat_model.model,
            usage=chat_model.usage,
            done_reason="length" if conversation.stopped_short else "stop",
        )
        return conversation.chat, [Message("user", request.input), *map(from_wire, run.messages)], result

    if request.session_id is None:
        await store.check()  # no model time for an answer that cannot be kept
        chat, messages, result = await answer(Chat(new_id(), owner, title_of(request.input)), [])
        await store.create(chat, messages)
        return result
    async with store.turn(owner, request.session_id) as turn:
        chat, messages, result = await answer(turn.chat, await turn.messages(turn.chat.summarised))
        await turn.commit(messages, **_changes(chat))
    return result


async def compact(models: ChatModels, store: Store, exchange: HttpExchange, session_id: str) -> Session:
    async with store.turn(exchange.caller.name, session_id) as turn:
        chat, messages = turn.chat, await turn.messages(0)
        chat_model = await models.open(exchange, chat.model)
        conversation = Conversation(chat_model, chat, messages[chat.summarised :])
        if await conversation.compact(min(chat_model.limit, chat.tokens * 2) // 4):
            chat = await turn.commit([], **_changes(conversation.chat))
    return views.session(chat, messages)


async def run_once(
    models: ChatModels, exchange: HttpExchange, request: AgentRequest, on_text: OnText | None
) -> AgentResult:
    chat_model = await models.open(exchange, request.model)
    conversation = Conversation(chat_model, Chat("", exchange.caller.name))
    run = await conversation.answer(request.input, on_text, request.max_steps)
    return AgentResult(
        output=run.output,
        steps=[AgentStep(**asdict(step)) for step in run.steps],
        model=chat_model.model,
        usage=chat_model.usage,
        done_reason="length" if conversation.stopped_short else "stop",
    )


def _changes(chat: Chat) -> dict[str, Any]:
    return {name: getattr(chat, name) for name in _CHANGING}
