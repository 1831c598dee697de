"""Labels and label selectors, by Kubernetes' rules."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from corral_pool.resources.base import DNS_LABEL, Matches, Spec

_MOST_TERMS = 32
LABEL_NAME = "[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
LABEL_NAME_ADVICE = "up to 63 letters, digits, '_', '-' and '.', with a letter or digit at each end"
_KEY = Matches(
    rf"({DNS_LABEL}(\.{DNS_LABEL})*/)?{LABEL_NAME}",
    317,
    f"a label's key must be an optional domain and '/', then {LABEL_NAME_ADVICE}",
)
_VALUE = Matches(f"({LABEL_NAME})?", 63, f"a label's value must be {LABEL_NAME_ADVICE}")

LabelKey = Annotated[str, _KEY]
LabelValue = Annotated[str, _VALUE]
# As in metadata, null is the empty value. Dropping the entry would widen a selector.
Labels = dict[LabelKey, Annotated[LabelValue, BeforeValidator(lambda value: "" if value is None else value)]]

_MATCH_LABELS = {
    "type": "object",
    "maxProperties": _MOST_TERMS,
    "additionalProperties": _VALUE.schema() | {"default": ""},
    "x-kubernetes-validations": [
        {
            "rule": f"self.all(key, size(key) <= {_KEY.longest} && key.matches(r'^{_KEY.pattern}$'))",
            "message": _KEY.advice,
        }
    ],
}
_VALUES_ADVICE = "In and NotIn need values; Exists and DoesNotExist take none"


class LabelExpression(Spec):
    cel_rules = (
        {
            "rule": "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)",
            "message": _VALUES_ADVICE,
        },
    )

    key: LabelKey
    """The label's key."""
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    """How the label relates to the values. NotIn also matches an endpoint without the label."""
    values: list[LabelValue] = Field(default=[], max_length=64)
    """The values, for In and NotIn."""

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        if (self.operator in ("In", "NotIn")) != bool(self.values):
            raise ValueError(_VALUES_ADVICE)
        return self


class LabelSelector(Spec):
    match_labels: Annotated[Labels, Field(max_length=_MOST_TERMS), WithJsonSchema(_MATCH_LABELS)] = Field(
        default_factory=dict
    )
    """Labels that an endpoint must have, all of them."""
    match_expressions: list[LabelExpression] = Field(default=[], max_length=_MOST_TERMS)
    """Conditions that an endpoint's labels must meet, all of them."""
