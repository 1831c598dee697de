"""What a finished request teaches: speeds, how requests slow each other, slots, and the size of the cache."""

import math

from corral_gateway.scheduling.fleet import Runner, ServerModel
from corral_gateway.scheduling.speed import LOAD, PROMPT, Timing
from corral_gateway.scheduling.ticket import Lease, Ticket

# After the first replies, a sample is enough, which saves CPU when they are many.
_FIRST_REPLIES = 256
_SAMPLE_PERIOD = 0.02
_FEWEST_TOKENS = 32  # below this, a prompt's time is all overhead
_LONGEST_ANSWER = 1_000_000  # tokens; a server may report any number
# The server's total also holds templating, tokenizing and sampling, which are no wait for a slot.
_OVERHEAD_SECONDS = 0.1
_OVERHEAD_SHARE = 0.25
# A stream's last frame can arrive after the next one's first, so a shorter overlap proves nothing.
_SHORTEST_OVERLAP = 0.15
_SURELY_EARLIER = 0.5


def learn(ticket: Ticket, lease: Lease, output: int, timing: Timing, now: float) -> None:
    """Updates the estimates, from the server's own timings or else from the clock."""
    server_model, slot = lease.runner.server_model, lease.slot
    model, output = server_model.model, min(output, _LONGEST_ANSWER)
    slot.prompt.tokens = ticket.tokens + output
    only_loaded = not ticket.tokens or (timing.load is not None and timing.prompt is None)
    is_usual = not (only_loaded or lease.cold or lease.recall) and model.served > _FIRST_REPLIES
    if is_usual and now < server_model.learned_at + _SAMPLE_PERIOD:
        return
    server_model.learned_at = now
    speed, host, elapsed = server_model.speed, server_model.host, now - lease.began
    others = max((host.busy_seconds(now) - lease.busy_seconds) / elapsed - 1, 0.0) if elapsed > 0 else 0.0
    load, prompt, writing = _durations(lease, output, timing, now)
    if load is not None and lease.times_load:
        held_up = lease.runner.held_up
        speed.learn(LOAD, max(load - held_up, load / 4) if held_up < load else load, 1)
    if writing is not None and output > 1:
        speed.learn_output(writing, output, others, is_steady=not (lease.cold or lease.extra))
    prompt = prompt and prompt / (1 + speed.slowdown * lease.others)
    read = _tokens_read(ticket, lease, prompt, timing.cached_share)
    if prompt is not None and read >= _FEWEST_TOKENS:
        speed.learn(PROMPT, prompt, read)
    if only_loaded:
        lease.runner.restore(slot, lease.before)
    else:
        model.served += 1
        model.demand.served(read, output, max(1 / model.served, 0.05))
    lease.runner.measure()


def learn_slots(lease: Lease, timing: Timing | None, now: float) -> None:
    """Counts the requests that ran beside this one, before its slot is released."""
    runner, slots = lease.runner, lease.runner.server_model.slots
    if not slots.is_learned or (
        len(runner.busy) == 1 and slots.seen == 1 and not slots.was_tried(lease.began)
    ):
        return
    before, waited, began_at_once = (slots.seen, slots.try_at), False, False
    if slots.trials:
        count_streams(runner, now)
    if timing is not None and timing.total and timing.prompt is not None:
        work = timing.prompt + (timing.output or 0.0)
        # Each end is taken from the clock reading that errs inwards.
        start, end = now - 0.95 * work, min(lease.began + timing.total, now) - 0.05 * work
        if start < end:
            slots.note_span(start, end)
        unexplained = timing.total - (timing.load or 0.0) - work
        if lease.first_byte is not None:
            until_first = lease.first_byte - lease.began - (timing.load or 0.0) - timing.prompt
            unexplained, work = min(unexplained, until_first), timing.prompt
        waited = unexplained > _OVERHEAD_SECONDS + _OVERHEAD_SHARE * work
        began_at_once = unexplained <= _OVERHEAD_SECONDS
    elif lease.first_byte is None and now - lease.began >= lease.patience:
        waited = True
    slots.note_end(lease.slot, now, waited=waited, began_at_once=began_at_once)
    if before != (slots.seen, slots.try_at):
        _share_slots(runner.server_model)


def count_streams(runner: Runner, now: float) -> None:
    """Judges a trial by the answers that are under way, without waiting for their ends.

    A server hands out slots in order, so a request that was sent well before such an answer has one too.
    """
    writing = [slot for slot in runner.busy if slot.first_byte < now - _SHORTEST_OVERLAP]
    before = max((slot.began for slot in writing), default=-math.inf) - _SURELY_EARLIER
    if before < runner.ready_at:  # all that waited for the load came at once
        before = -math.inf
    count = len({*writing, *(slot for slot in runner.busy if slot.began < before)})
    if (slots := runner.server_model.slots).is_learned and count > slots.seen:
        slots.note_overlap(count)
        _share_slots(runner.server_model)


def take_peers_slots(server_model: ServerModel, count: int) -> None:
    """Takes another gateway's larger count. With a smaller one, this gateway would never find a slot free."""
    if server_model.slots.is_learned and count > server_model.slots.seen:
        server_model.slots.note_peers_count(count)
        _share_slots(server_model)


def _share_slots(server_model: ServerModel) -> None:
    """Applies a changed count of slots, also to the server's models that have none of their own."""
    host = server_model.host
    for other in host.server_models.values():
        other.slots.follow(server_model.slots)
    for runner in host.runners.values():
        runner.measure()


def _durations(
    lease: Lease, output: int, timing: Timing, now: float
) -> tuple[float | None, float | None, float | None]:
    """The seconds that it took to load, to read and to write."""
    if timing.prompt is not None or timing.load is not None:
        return timing.load, timing.prompt, timing.output
    if lease.extra:  # the clock cannot tell its work from a wait
        return None, None, None
    elapsed, reading = now - lease.began, lease.uncached * lease.runner.server_model.speed.seconds(PROMPT)
    if lease.first_byte is not None:
        waited, writing = lease.first_byte - lease.began, now - lease.first_byte
        return (max(waited - reading, waited / 4), None, writing) if lease.cold else (None, waited, writing)
    if not output:
        return (elapsed, None, None) if lease.cold else (None, elapsed, None)
    return None, None, timing.output if lease.cold else max(elapsed - reading, elapsed / 4)


def _tokens_read(ticket: Ticket, lease: Lease, seconds: float | None, cached_share: float | None) -> float:
    """The tokens that were not cached, or 0 if that is unclear. It notes if a displaced prompt was kept."""
    server_model, recall = lease.runner.server_model, lease.recall
    reported = None if cached_share is None else ticket.tokens * (1 - cached_share)
    if recall is None:
        return lease.uncached if reported is None else reported
    if reported is not None:
        hit = reported < (recall.read_if_kept + recall.read_if_lost) / 2
    elif seconds and server_model.speed.is_measured(PROMPT) and recall.read_if_lost > 3 * recall.read_if_kept:
        hit = seconds < 0.5 * recall.read_if_lost * server_model.speed.seconds(PROMPT)
    else:
        return lease.uncached if recall.read_if_lost < 1.5 * recall.read_if_kept else 0.0
    server_model.cache.note(recall.depth, hit=hit, is_newest=recall.is_newest)
    for other in server_model.host.server_models.values():
        other.cache.follow(server_model.cache)
    return reported if reported is not None else recall.read_if_kept if hit else recall.read_if_lost
