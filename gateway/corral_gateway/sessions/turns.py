"""Turns, compactions and agent runs. Each stores once, at its end, so a failed one changes nothing."""

from dataclasses import asdict, replace
from typing import Any

from corral_gateway.client import Client
from corral_gateway.errors import Refusal
from corral_gateway.gateway import Gateway
from corral_gateway.relay.models import OnText
from corral_gateway.sessions import views
from corral_gateway.sessions.choice import default_model, is_embedder
from corral_gateway.sessions.conversation import Conversation
from corral_gateway.sessions.records import Chat, Message, new_id
from corral_gateway.sessions.schemas import (
    AgentRequest,
    AgentResult,
    AgentStep,
    ChatRequest,
    ChatResult,
    Session,
)
from corral_gateway.sessions.store import Store
from corral_gateway.sessions.titles import title_of
from corral_gateway.sessions.voice import Voice, from_wire
from corral_pool.snapshot import Agent

_CHANGING = ("model", "system", "summary", "summarised", "tokens", "limit", "compactions")


async def take_turn(
    gateway: Gateway, store: Store, client: Client, ask: ChatRequest, on_text: OnText | None
) -> ChatResult:
    owner = client.caller.name

    async def answer(chat: Chat, history: list[Message]) -> tuple[Chat, list[Message], ChatResult]:
        voice = await _voice(gateway, client, ask.model or chat.model)
        chat = chat if ask.system is None else replace(chat, system=ask.system)
        conversation = Conversation(voice, chat, history)
        run = await conversation.answer(ask.input, on_text)
        result = ChatResult(
            session_id=chat.id,
            title=chat.title,
            output=run.output,
            context=views.context(conversation.chat),
            model=voice.model,
            usage=voice.usage,
            done_reason="length" if conversation.stopped_short else "stop",
        )
        return conversation.chat, [Message("user", ask.input), *map(from_wire, run.messages)], result

    if ask.session_id is None:
        await store.check()  # no model time for an answer that cannot be kept
        chat, messages, result = await answer(Chat(new_id(), owner, title_of(ask.input)), [])
        await store.create(chat, messages)
        return result
    async with store.turn(owner, ask.session_id) as turn:
        chat, messages, result = await answer(turn.chat, await turn.messages(turn.chat.summarised))
        await turn.commit(messages, **_changes(chat))
    return result


async def compact(gateway: Gateway, store: Store, client: Client, session_id: str) -> Session:
    async with store.turn(client.caller.name, session_id) as turn:
        chat, messages = turn.chat, await turn.messages(0)
        voice = await _voice(gateway, client, chat.model)
        conversation = Conversation(voice, chat, messages[chat.summarised :])
        if await conversation.compact(min(voice.limit, chat.tokens * 2) // 4):
            chat = await turn.commit([], **_changes(conversation.chat))
    return views.session(chat, messages)


async def run_once(
    gateway: Gateway, client: Client, ask: AgentRequest, on_text: OnText | None
) -> AgentResult:
    voice = await _voice(gateway, client, ask.model)
    conversation = Conversation(voice, Chat("", client.caller.name))
    run = await conversation.answer(ask.input, on_text, ask.max_steps)
    return AgentResult(
        output=run.output,
        steps=[AgentStep(**asdict(step)) for step in run.steps],
        model=voice.model,
        usage=voice.usage,
        done_reason="length" if conversation.stopped_short else "stop",
    )


def _changes(chat: Chat) -> dict[str, Any]:
    return {name: getattr(chat, name) for name in _CHANGING}


async def _voice(gateway: Gateway, client: Client, model: str | None) -> Voice:
    model = model or await _default(gateway, client)
    offer = await gateway.inventory.find(model, client.caller)
    if is_embedder(offer):
        raise Refusal(400, f"model '{model}' makes embeddings and cannot chat")
    return Voice(
        gateway.models,
        client,
        model,
        await gateway.models.context_limit(client, model),
        offer.route.agent if offer.route else Agent(),
        thinks=any("thinking" in target.model.capabilities for target in offer.targets),
    )


async def _default(gateway: Gateway, client: Client) -> str:
    inventory = gateway.inventory
    await inventory.first_probes()
    routes = inventory.snapshot.routes if inventory.snapshot else ()
    offers = inventory.offers_for(client.caller)
    if model := default_model(routes, gateway.settings.default_model, offers, client.caller):
        return model
    if not any(server.health == "up" for server in inventory.servers):
        raise Refusal(503, "no server of the pool can be reached", retry_after=2)
    if any(target.model.show is None for offer in offers for target in offer.targets):
        raise Refusal(503, "the servers have not yet said which of their models can chat", retry_after=2)
    raise Refusal(404, "the pool has no chat model that you may use: pull one, or name one in 'model'")
