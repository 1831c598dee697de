"""The sizes that a context grows through, and what has been learned of them for one model on one server."""

from dataclasses import dataclass

FIRST_STEP = 4096  # which is also Ollama's smallest built-in default
LAST_STEP = 262144  # for a model whose trained length is not known
# A size that pushed other models out goes back once nobody has needed it for this long.
UNNEEDED_SECONDS = 600.0
NO_MEMORY_SECONDS = 600.0
_MOST_FAILED_PROBES = 3


def step_for(tokens: int) -> int:
    """The smallest step that holds this many tokens. Each is twice the one before."""
    return max(FIRST_STEP, 1 << (tokens - 1).bit_length())


def step_below(size: int) -> int:
    return 1 << ((size - 1).bit_length() - 1)


@dataclass(slots=True)
class ContextFacts:
    """What loads and probes have shown of a model's context on one server."""

    trained: int | None = None
    default: int | None = None  # what it last ran with when nothing set num_ctx
    failed_probes: int = 0  # in a row, that were made to see that default and did not
    largest_held: int = 0
    # The smallest size that does not fit into memory, until when that is believed, and if it was tried here.
    no_memory_at: int | None = None
    no_memory_until: float = 0.0
    failed_here: bool = False
    spills_at: int | None = None  # the smallest size that is partly off a GPU which holds the usual one
    usually_on_gpu: bool | None = None

    @property
    def may_be_probed(self) -> bool:
        return self.failed_probes < _MOST_FAILED_PROBES

    def capped(self, size: int) -> int:
        """The context that Ollama really runs for this `num_ctx`."""
        return self.trained if self.trained and size > self.trained else size

    def spills(self, size: int) -> bool:
        return self.spills_at is not None and size >= self.spills_at

    def note_no_memory(self, size: int, now: float) -> None:
        self.no_memory_at = min(size, self.no_memory_at or size)
        self.no_memory_until = now + NO_MEMORY_SECONDS

    def expire(self, now: float) -> bool:
        """Forgets an old lack of memory, which other programs may have caused. Returns whether it did."""
        if self.no_memory_at is None or now < self.no_memory_until:
            return False
        self.no_memory_at, self.failed_here = None, False
        return True

    def note_loaded(self, size: int, gpu_share: float | None, *, grown: bool) -> None:
        """Takes a probe's view of the loaded model: its context, and how much of it is on a GPU."""
        self.largest_held = max(self.largest_held, size)
        if gpu_share is None:
            return
        if not grown:
            self.usually_on_gpu = gpu_share >= 1
        # A model that is partly off the GPU at any size, or a server without one, gains little by going back.
        is_on_gpu = gpu_share > 0 if self.usually_on_gpu is None else self.usually_on_gpu
        if is_on_gpu and gpu_share < 1:
            self.spills_at = min(size, self.spills_at or size)
        elif not is_on_gpu or self.spills(size):
            self.spills_at = None
