"""What a resource's status says of its declared models, and of models that some servers lack. Pure."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from corral_operator.conditions import ConditionState, Reason
from corral_operator.wording import clauses, few
from corral_pool.pulls import Pull, cause_of
from corral_pool.report import LackingModel
from corral_pool.snapshot import Endpoint

Pulls = Callable[[str, str], Sequence[Pull] | None]  # as `ModelPuller.pulls`
Entry = dict[str, Any]

_MOST_NAMED = 3


def server_pulls(endpoint: Endpoint, pulls: Sequence[Pull] | None, last: list[Entry] | None) -> list[Entry]:
    """A server's `pulls` in status. `last`, as written for this spec, bridges an operator's restart."""
    if pulls is None:
        return [_entry(Pull(model.name)) for model in endpoint.models] if last is None else last
    written = {entry["model"]: entry for entry in last or ()}
    return [_stable_entry(pull, written.get(pull.model)) for pull in pulls]


def _stable_entry(pull: Pull, last: Entry | None) -> Entry:
    if last and last["state"] == "Failed" and pull.percent <= last.get("percent", 0):
        is_new_cause = pull.message and cause_of(pull.message) != cause_of(last.get("message", ""))
        return last | {"message": pull.message} if is_new_cause else last
    return _entry(pull)


def _entry(pull: Pull) -> Entry:
    fields = {"model": pull.model, "state": pull.state, "percent": pull.percent, "message": pull.message}
    return {name: value for name, value in fields.items() if value}


def models_pulled(endpoint: Endpoint, servers: Sequence[Entry]) -> ConditionState:
    """The ModelsPulled condition."""
    if all(server.terminating for server in endpoint.servers):
        return ConditionState("False", Reason.NO_SERVERS, "There is no server to pull to")
    failures: dict[tuple[str, str], list[str]] = defaultdict(list)
    lacking: dict[str, list[str]] = defaultdict(list)
    for server in servers:
        for pull in server.get("pulls", ()):
            if pull["state"] == "Failed":
                failures[pull["model"], pull.get("message", "")].append(server["name"])
            progress = f"{pull.get('percent', 0)}%" if pull["state"] == "Pulling" else "waiting"
            lacking[pull["model"]].append(f"{server['name']} ({progress})")
    if failures:
        causes = (f"Cannot pull {model} to {few(names)}: {why}" for (model, why), names in failures.items())
        return ConditionState("False", Reason.PULL_FAILED, "; ".join(causes))
    if lacking:
        where = "; ".join(f"{model} to {few(names)}" for model, names in lacking.items())
        return ConditionState("False", Reason.PULLING, f"Pulling {where}")
    return ConditionState("True", Reason.MODELS_PULLED, "Every server has the declared models")


def pull_clause(pulled: ConditionState, servers: Sequence[Entry]) -> str:
    """What `Ready` repeats of ModelsPulled. Pulls that only wait for servers that are down add nothing."""
    is_news = any(
        server["ready"] or pull["state"] != "Waiting"
        for server in servers
        for pull in server.get("pulls", ())
    )
    return pulled.message[0].lower() + pulled.message[1:] if is_news else ""


def lacking_models(offered: Sequence[list[LackingModel]], last: list[Entry], incomplete: bool) -> list[Entry]:
    """`lackingModels`, from each gateway's view. What is written stays while any gateway may still see it."""
    views = [[model.model_dump() for model in view] for view in offered]
    return last if incomplete or not views or last in views else min(views, key=repr)


def lacking_clause(lacking: Sequence[Entry]) -> str:
    models = defaultdict(list)
    for entry in lacking[:_MOST_NAMED]:
        verb = "lacks" if entry["count"] == 1 else "lack"
        models[f"{few(entry['servers'], entry['count'])} {verb}"].append(entry["model"])
    rest = "see lackingModels for more" if len(lacking) > _MOST_NAMED else ""
    return clauses(*(f"{who} {', '.join(names)}" for who, names in models.items()), rest)
