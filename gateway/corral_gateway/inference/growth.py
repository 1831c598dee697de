"""Giving a larger context to an answer that has filled its own."""

from corral_gateway.inference import fit
from corral_gateway.inference.dispatcher import Dispatcher
from corral_gateway.inference.metering import longest_answer
from corral_gateway.inference.plans import JobTicket
from corral_gateway.inference.run import Run
from corral_gateway.scheduling.ticket import Ending

# Each doubles the context. Ollama itself ends an answer at ten times its context.
MOST_GROWTHS = 3


def filled_context(run: Run) -> int | None:
    """The context of the latest attempt, if its answer has filled that."""
    attempt, reply = run.attempt, run.reply
    if attempt is None or reply is None or run.job.operation.embeds:
        return None
    context = attempt.placement.context
    is_full = context and (reply.usage.fills(context) if attempt.first_byte is None else reply.held)
    return context if is_full else None


async def with_room(
    run: Run, ticket: JobTicket, tail: bytes, context: int, dispatcher: Dispatcher
) -> bytes | None:
    """The reply's end, or None if the job is placed again: a stream goes on, and a plain reply restarts."""
    attempt, reply = run.attempt, run.reply
    assert attempt is not None
    assert reply is not None
    usage, longest, is_plain = reply.usage, longest_answer(ticket), attempt.first_byte is None
    if not is_plain:
        dispatcher.keep_to(ticket, attempt.placement.target)
    if (
        (usage.completion or 0) >= longest
        or run.growths >= MOST_GROWTHS
        or ticket.context > context
        or dispatcher.most_context(ticket, elsewhere=False) <= context
    ):
        return tail + reply.release(reply.held) if reply.held else tail
    if is_plain:
        run.short_reply = attempt, tail
        dispatcher.loaded(ticket)
    else:
        if tail:
            await run.sink.write(tail)
        await run.pause(ticket, None)
    run.growths += 1
    ticket.context = max(fit.with_answer(usage.prompt or 0, longest), context + 1)
    dispatcher.retry(ticket, Ending.NEUTRAL)
    return None
