"""The limits on what clients and servers send. docs/limits.md states them for users."""

MIB = 2**20

BODY_SECONDS = 300.0
# A model's file may be of any size and take any time, so the limit is on a pause in it.
UPLOAD_PAUSE_SECONDS = 300.0
# How long a client may leave a reply unread, where no route sets `timeouts.idle`.
UNREAD_SECONDS = 300.0
# What a waiting request takes besides its body: its connection, its task and their objects.
WAITING_REQUEST_BYTES = 20 * 1024
BODY_FIELDS = 1000
BODY_NESTING = 256
BODY_CONTAINERS = 1_000_000
# Translation repeats a role for each part of a message, and a namespace for each of its tools.
REPEATED_NAME_CHARACTERS = 128
# A batch with more texts is not split, as each would be an object for as long as it runs.
BATCH_TEXTS = 100_000

CONNECT_SECONDS = 5.0
# One upload feeds many servers, so one that reads nothing holds up the others for this long.
UPLOAD_STALL_SECONDS = 30.0
# How long requests wait for the /api/show of a model that is new or has changed.
DETAILS_SECONDS = 5.0
# Generate's last line holds every token id of the context.
UPSTREAM_LINE_BYTES = 16 * MIB
# A batch of 2,048 embeddings with 4,096 dimensions is about 100 MiB.
UPSTREAM_REPLY_BYTES = 256 * MIB
UPSTREAM_ERROR_BYTES = MIB
# The text of a stream that is kept for resuming it, which is about a million tokens.
TRANSCRIPT_BYTES = 4 * MIB

USER_NAME_BYTES = 256
PEOPLE_PER_KEY = 10_000  # in a calendar month
OPEN_USAGE_QUESTIONS = 32  # requests of one key for /v1/usage
# While the ledger is away. A row is one hour of one person, model and endpoint.
UNSENT_USAGE_ROWS = 50_000
# A stopping gateway waits for the ledger for the rest of its grace, within these bounds.
USAGE_DRAIN_SECONDS = 8.0, 120.0
USAGE_QUERY_ROWS = 200_000  # which take about 100 MB
# Between a gateway and the one that keeps its ledger, compressed.
LEDGER_CALL_BYTES = 4 * MIB
LEDGER_REPLY_BYTES = 64 * MIB

SNAPSHOT_BYTES = 4 * MIB
CLIENT_ID_BYTES = 128  # of a client's own X-Request-Id
FILTER_CHARACTERS = 300  # of a search among the latest requests


def held_body_bytes(largest_body: int) -> int:
    """The limit on all bodies that are being read or that wait for a slot."""
    return max(256 * MIB, 2 * largest_body)
