"""What the model sees of a chat during one request. Nothing here is stored."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from corral_gateway.api.agent.completion import Completion, OnText
from corral_gateway.api.agent.loop import Run, run_agent
from corral_gateway.api.sessions import fit
from corral_gateway.api.sessions.chat_model import ChatModel, TooLong, from_wire, to_wire
from corral_gateway.api.sessions.compaction import summarise
from corral_gateway.api.sessions.records import Chat, Message
from corral_gateway.wire.usage import text_tokens

_SMALLEST_RESULT = 128  # bytes


class Conversation:
    """Answers one input within the model's context, and compacts the history where it must."""

    def __init__(self, chat_model: ChatModel, chat: Chat, history: Sequence[Message] = ()) -> None:
        """`history` is the messages that the chat's summary does not cover."""
        self._chat_model = chat_model
        self._history = history
        self.chat = replace(chat, model=chat_model.model, limit=chat_model.limit)
        self.stopped_short = False

    async def answer(self, text: str, on_text: OnText | None, max_steps: int | None = None) -> Run:
        question, limit = Message("user", text), self._chat_model.limit
        if (size := fit.tokens_of([*self._system(), question])) >= limit:
            what = "the input with the system prompt" if self._system() else "the input"
            raise TooLong(f"{what}, about {size} tokens,", limit)
        if max(self.chat.tokens, fit.tokens_of(self._past())) + fit.tokens_of([question]) > fit.prompt_budget(
            limit
        ):
            # Compact down to half, or the next turn would have to compact again.
            await self.compact(min(limit // 4, limit // 2 - size))

        async def complete(messages: Sequence[Any], tools: list[dict[str, Any]] | None) -> Completion:
            return await self._complete([*map(from_wire, messages)], tools, on_text)

        run = await run_agent(complete, self._chat_model.agent, to_wire([question]), max_steps)
        if on_text and run.notice:
            await on_text([run.notice])
        return run

    async def compact(self, keep_tokens: int) -> bool:
        """Summarises all but the latest `keep_tokens` of the history. False if there is nothing to do."""
        count, chat = fit.count_to_summarise(self._history, keep_tokens), self.chat
        # A summary that was made for a larger context can be too long by itself.
        if not count and text_tokens(chat.summary) <= self._chat_model.limit // 4:
            return False
        before = fit.tokens_of(self._past())
        summary = await summarise(self._chat_model, chat.summary, self._history[:count])
        self._history = self._history[count:]
        self.chat = replace(
            chat, summary=summary, summarised=chat.summarised + count, compactions=chat.compactions + 1
        )
        # The new size is scaled from the server's last count, which knows the tokenizer.
        self.chat = replace(self.chat, tokens=-(-chat.tokens * fit.tokens_of(self._past()) // before))
        return True

    async def _complete(
        self, turn: list[Message], tools: list[dict[str, Any]] | None, on_text: OnText | None
    ) -> Completion:
        limit, result_size = self._chat_model.limit, fit.longest_result(turn)
        fields = {"tools": tools} if tools else {}
        may_compact = True
        while True:
            prompt = [*self._past(), *fit.with_short_results(turn, result_size)]
            may_shorten = result_size > _SMALLEST_RESULT
            if not (may_shorten and fit.tokens_of(prompt) > fit.prompt_budget(limit)):
                try:
                    completion = await self._chat_model.complete(prompt, on_text, **fields)
                    break
                except TooLong:
                    if not (may_compact or may_shorten):
                        raise self._too_long(bool(tools) or len(turn) > 1) from None
            if may_compact:
                may_compact = False
                if not (await self.compact(0) or may_shorten):
                    raise self._too_long(bool(tools) or len(turn) > 1)
            else:
                result_size = result_size * 2 // 3
        self.stopped_short = completion.done_reason == "length"
        # Thinking is counted but not kept, and no text has more tokens than bytes.
        kept = min(completion.kept_tokens, len(completion.text.encode()))
        self.chat = replace(self.chat, tokens=completion.prompt_tokens + kept)
        return completion

    def _too_long(self, with_tools: bool) -> TooLong:
        others = {
            "the system prompt": self._system(),
            "the summary": self.chat.summary,
            "the tools": with_tools,
        }
        beside = " and ".join(name for name, is_there in others.items() if is_there)
        return TooLong(f"the input, with {beside}," if beside else "the input", self._chat_model.limit)

    def _system(self) -> list[Message]:
        text = "\n\n".join(filter(None, (self._chat_model.agent.system_prompt, self.chat.system)))
        return [Message("system", text)] if text else []

    def _past(self) -> list[Message]:
        # As a system message the summary would displace the one that is built into the model.
        summary = [
            Message("user", f"Our conversation so far:\n{self.chat.summary}"),
            Message("assistant", "OK."),
        ]
        return [*self._system(), *(summary if self.chat.summary else ()), *self._history]
