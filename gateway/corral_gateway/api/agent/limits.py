"""The time and size limits of one agent run. docs/modelroute.md states them."""

RUN_SECONDS = 1800.0
CONNECT_SECONDS = 30.0  # to connect and read the whole list of tools
CALL_SECONDS = 60.0

RESULT_CHARACTERS = 8000
REPLY_BYTES = 4 * 2**20  # one HTTP reply, and all the pages of a list together
LIST_PAGES = 128
