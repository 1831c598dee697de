"""The routes that tell what was used."""

from corral_gateway.reference.entry import JSON, Entry
from corral_gateway.reference.json_schema import array, choice, integer, named, nullable, record, text

_COUNTS = {"requests": integer(), "prompt_tokens": integer(), "completion_tokens": integer()}
_SUMS = named("UsageSums", record(_COUNTS))
_BUDGET = named(
    "Budget",
    record(
        {
            "scope": choice("key", "team", "user"),
            "period": choice("day", "month"),
            "tokens": integer("The budget, for prompts and answers together."),
            "used": integer("By all who share the budget."),
            "left": integer(minimum=0),
            "resets_at": text(format="date-time"),
        }
    ),
)

# The document is the client port's, so the admin port's route is told in prose.
INTRODUCTION = (
    "Requests and tokens, from the ledger. For the whole pool, an admin key reads "
    "`GET /usage?from=&to=&by=` on the admin port, 2331 by default. `from` and `to` take a date, an RFC 3339 "
    "time or an age such as `7d`, and cover the last 30 days by default. `by` lists any of `key`, `team`, "
    "`user`, `model`, `endpoint` and `day`. Each of the reply's `rows` has those fields and `requests`, "
    "`prompt_tokens` and `completion_tokens`. With `format=csv`, the reply is CSV."
)

ENTRIES = (
    Entry(
        "GET",
        "/v1/usage",
        "Get your usage and budgets",
        "What this key has used, and what is left of each budget that applies to it. For a key with "
        "`userHeader`, it is the usage of the person whom that header names.",
        replies={
            JSON: record(
                {
                    "key": text("The caller's name."),
                    "team": text(),
                    "user": nullable(text("Null if the key names no people. Empty for the shared person.")),
                    "today": _SUMS,
                    "this_month": _SUMS,
                    "budgets": array(_BUDGET),
                }
            )
        },
        errors={
            404: "The gateway keeps no usage.",
            429: "The key has too many of these requests open. See `Retry-After`.",
            503: "The ledger is away.",
        },
    ),
)
