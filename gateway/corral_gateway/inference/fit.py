"""How much context a job wants, and what follows when its prompt does not fit. Pure."""

from msgspec import Raw

from corral_gateway.errors import GatewayError, PromptTooLong
from corral_gateway.inference.metering import longest_answer
from corral_gateway.inference.plans import JobTicket, candidate_of
from corral_gateway.scheduling.contexts import FIRST_STEP
from corral_gateway.scheduling.ticket import Lease
from corral_gateway.wire import ollama
from corral_gateway.wire.dialect import Cut
from corral_gateway.wire.overflow import Overflow
from corral_gateway.wire.usage import Usage

# Ollama's defaults below this are not looked for.
SMALLEST_CONTEXT = 512
# Each refusal leads to a larger context. This ends the tries if the pool keeps changing meanwhile.
_MOST_REFUSALS = 16
MOST_CUTS = 4  # each keeps half as much as the one before
_PROMPT_SHARE = 3 / 4  # of a context; the rest is for the answer
_TRUE, _FALSE, _AUTO = Raw(b"true"), Raw(b"false"), Raw(b'"auto"')


def with_answer(tokens: int, max_output: float) -> int:
    """The context for a prompt and its answer, which gets a quarter unless it is bound to need less."""
    return int(min(tokens / _PROMPT_SHARE, tokens + max_output))


def needs_measuring(ticket: JobTicket, lease: Lease) -> bool:
    """Whether a prompt that may need more is bound for a default context that nobody has seen yet."""
    return lease.context is None and ticket.context > SMALLEST_CONTEXT and is_default_unseen(ticket, lease)


def is_default_unseen(ticket: JobTicket, lease: Lease) -> bool:
    """Whether the lease runs with a default context that no probe has seen since the load, and one could."""
    candidate, runner = lease.candidate, lease.runner
    if lease.num_ctx or ticket.background or candidate.fixed or not candidate.can_be_measured:
        return False
    return runner.context is None or runner.load_options is None


def check_read_whole(ticket: JobTicket, context: int | None, usage: Usage) -> None:
    """Raises if Ollama seems to have cut the prompt, on a route where it cannot be told not to.

    Ollama does not report the cut, so this goes by the estimate. The error has the words of Ollama's own
    refusal, so that `read_overflow` knows it.
    """
    limit = context or FIRST_STEP
    if (usage.prompt or 0) <= limit < ticket.tokens:
        raise GatewayError(400, "the input length exceeds the context length")


def may_cut(ticket: JobTicket, *, without_route: bool) -> bool:
    """Whether cutting was asked for: by the request, else by its route, or by the flag if it has none."""
    job, route = ticket.job, ticket.served_model.route
    asked = job.request.fields.get("truncate")
    if asked in (_TRUE, _FALSE):
        return bool(asked == _TRUE)
    if job.request.fields.get("truncation") == _AUTO or job.operation is ollama.EMBED:
        return True
    return route.truncate if route else without_route


class Refusals:
    """What servers have said of a prompt that did not fit."""

    __slots__ = ("count", "cuts", "limit", "tokens")

    def __init__(self) -> None:
        self.count = 0
        self.tokens: int | None = None  # if one of them counted
        self.limit = 0  # the largest context that is known to have refused it
        self.cuts = 0  # how often it has been cut, which holds for every attempt from then on

    def note(self, overflow: Overflow, ticket: JobTicket, lease: Lease) -> None:
        """Takes a refusal, and raises the context that the ticket wants."""
        refused_by = overflow.limit or lease.context or 0
        # A default that has not been seen passes for the first step, so only more than that is a new load.
        ran = refused_by if lease.candidate.fixed else lease.context or max(refused_by, FIRST_STEP)
        self.count += 1
        if not self.cuts:
            self.tokens = overflow.tokens or self.tokens
        self.limit = max(self.limit, refused_by)
        tokens = overflow.tokens or self._estimate(ticket, refused_by)
        ticket.context = max(ticket.context, ran + 1, with_answer(tokens, longest_answer(ticket)))

    def may_fit(self, context: int, lease: Lease) -> bool:
        """Whether the prompt is worth a try with this context, after that lease's refusal."""
        ran = 0 if lease.candidate.fixed else lease.context or 0
        return self.count < _MOST_REFUSALS and context > max(self.tokens or 0, self.limit, ran)

    def cut(self, ticket: JobTicket, lease: Lease) -> Cut:
        """How to cut the prompt for the lease's context."""
        context = lease.context or self.limit or FIRST_STEP
        share = min(context * _PROMPT_SHARE / (self.tokens or self._estimate(ticket, context)), 1.0)
        return Cut(not candidate_of(lease).target.server.shift_reloads, share / 2 ** (self.cuts - 1))

    def error(self, ticket: JobTicket, most: int) -> PromptTooLong:
        """`most` is the context that the prompt could have had, which a counted one was not tried with."""
        limit = max(self.limit, most if self.tokens and most <= self.tokens else 0) or FIRST_STEP
        return PromptTooLong(max(self.tokens or self._estimate(ticket, limit), limit + 1), limit)

    def _estimate(self, ticket: JobTicket, refused_by: int) -> int:
        return max(ticket.job.request.context_tokens, refused_by + 1)
