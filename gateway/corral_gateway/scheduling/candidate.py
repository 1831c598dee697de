"""A place where a request could run, and the context that it would get there."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass

from corral_gateway.scheduling.contexts import FIRST_STEP, LAST_STEP, step_below, step_for
from corral_gateway.scheduling.fleet import LoadOptions, Runner, ServerModel

UNKNOWN_CONTEXT = sys.maxsize
_TOO_LARGE_SECONDS = 300.0
_MOST_TOO_LARGE = 16  # sets of options, for one model on one server


@dataclass(frozen=True, slots=True, eq=False)
class Candidate:
    """A model on a server that could run a request, with the options that it would be loaded with."""

    server_model: ServerModel
    load_options: LoadOptions = ()
    num_ctx: int | None = None  # the model's own or the route's, in place of the server's default
    priority: int = 0  # the endpoint's priority
    fixed: bool = False  # it runs with its usual context and no other
    floor: int = 0  # the client's num_ctx
    costly_options: LoadOptions = ()  # those of `load_options` that only the client asks for, and take memory
    max_context: int | None = None  # its endpoint's, on a host that several endpoints have

    @property
    def usual(self) -> int | None:
        """The context that it has until it grows. None until the server's default has been seen."""
        server_model = self.server_model
        return server_model.contexts.capped(self.num_ctx) if self.num_ctx else server_model.default_context

    @property
    def most(self) -> int:
        """The largest context that it can have."""
        if self.fixed:
            return self.usual or UNKNOWN_CONTEXT
        most, no_memory_at = self._most_allowed(), self.server_model.contexts.no_memory_at
        if no_memory_at is not None and most >= no_memory_at:
            most = max(step_below(no_memory_at), self.floor if self.floor < no_memory_at else 0)
        return max(most, self.usual or 0)

    @property
    def can_be_measured(self) -> bool:
        """Whether a load and a probe would show the server's default context."""
        config = self.server_model.host.config
        return config.loads and config.accepts_control and self.server_model.contexts.may_be_probed

    @property
    def floor_fits(self) -> bool:
        """False while the client's `num_ctx` is known to need more memory than the server has."""
        no_memory_at = self.server_model.contexts.no_memory_at
        if no_memory_at is None or self.fixed:
            return True
        return min(self.floor, self._most_allowed()) < no_memory_at

    @property
    def _context_cap(self) -> int | None:
        return self.max_context or self.server_model.host.config.max_context

    def _most_allowed(self) -> int:
        contexts = self.server_model.contexts
        return contexts.capped(self._context_cap or contexts.trained or LAST_STEP)

    def num_ctx_for(self, wanted: int, replaces: Runner | None = None) -> int | None:
        """The `num_ctx` to load it with, for a request that wants this much context. None is the default."""
        usual, needed = self.usual, max(wanted, self.floor)
        if self.fixed or (usual and needed <= usual):
            # Only a value of ours can take the place of the client's.
            return self.num_ctx or (usual if self.floor else None)
        if not (usual or self.floor):
            may_have_more = self._context_cap and wanted > self.most
            if wanted <= FIRST_STEP or (may_have_more and self.can_be_measured):
                return None
        # A client may have picked its value to just fit into memory. Those that keep raising it get steps.
        is_exact = needed == self.floor and not (replaces and replaces.is_grown)
        return min(max(needed, 0 if usual else FIRST_STEP) if is_exact else step_for(needed), self.most)

    def context_for(self, wanted: int) -> int:
        """The context that a load for this request would have."""
        return self.server_model.contexts.capped(self.num_ctx_for(wanted) or self.usual or FIRST_STEP)

    def is_grown(self, num_ctx: int | None) -> bool:
        return not self.fixed and self.server_model.contexts.capped(num_ctx or 0) > (self.usual or FIRST_STEP)

    def runs_on(self, runner: Runner, wanted: int = 0) -> bool:
        """Whether the runner may take the request without a reload."""
        if not self.server_model.host.config.loads:
            return True
        if runner.load_options is not None and runner.load_options != self.load_options:
            return False
        size, usual = runner.size, self.usual
        if size is None:
            return runner.load_options is None or self.num_ctx_for(wanted) is None
        if self.fixed:
            return size == usual if usual else runner.num_ctx is None
        # Less than the usual size is another route's choice, and would end this one's answers early.
        needed = max(wanted, self.floor, usual or (FIRST_STEP if runner.num_ctx else 0))
        if size < needed and size < self.most:
            return False
        contexts = self.server_model.contexts
        if runner.loading_since is not None and size >= (contexts.no_memory_at or UNKNOWN_CONTEXT):
            return False  # or the requests that share this load would keep trying it in turn
        if runner.is_unneeded or contexts.spills(size):
            own = self.context_for(wanted)
            return own >= size or (contexts.spills(own) and not runner.is_unneeded)
        return True

    def num_ctx_on(self, runner: Runner) -> int | None:
        """The `num_ctx` that keeps Ollama from reloading a runner which this candidate runs on."""
        if self.fixed:
            return self.num_ctx and (runner.num_ctx or self.num_ctx)
        if runner.num_ctx or runner.size is None:
            return runner.num_ctx or self.num_ctx_for(0)
        default = self.server_model.default_context
        is_default = runner.load_options is not None or (
            runner.size == default if default else runner.size <= FIRST_STEP
        )
        return None if is_default and not (self.num_ctx or self.floor) else runner.size

    def options_fit(self, now: float) -> bool:
        """False for a while after the model did not fit into this server's memory with these options."""
        return self.server_model.too_large.get(self.load_options, now) <= now

    def note_options_too_large(self, now: float) -> float:
        """Notes that these options need more memory than the server has. Returns when that is forgotten."""
        recent = [item for item in self.server_model.too_large.items() if item[1] > now][-_MOST_TOO_LARGE:]
        self.server_model.too_large = dict(recent) | {self.load_options: now + _TOO_LARGE_SECONDS}
        return now + _TOO_LARGE_SECONDS


def note_no_memory(failed: ServerModel, size: int, everywhere: Iterable[ServerModel], now: float) -> None:
    """Notes a context that did not fit into memory, for its server and for those that look like it.

    Each try may evict all of a server's models. No API tells its memory, so the servers of one endpoint count
    as alike, and those of others once two have failed.
    """
    failed.contexts.note_no_memory(size, now)
    failed.contexts.failed_here = True
    host = failed.host
    alike = [
        other
        for other in everywhere
        if other is not failed
        and other.contexts.largest_held < size
        and other.host.config.kind == host.config.kind
        and (other.host.default_context or 0) <= (host.default_context or FIRST_STEP)
    ]
    failed_at = [other.contexts.no_memory_at or 0 for other in alike if other.contexts.failed_here]
    for other in alike:
        if other.host.config.endpoint == host.config.endpoint != "":
            other.contexts.note_no_memory(size, now)
        elif failed_at:
            other.contexts.note_no_memory(max(size, min(failed_at)), now)
