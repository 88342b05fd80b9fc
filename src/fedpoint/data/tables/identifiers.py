"""Columns whose names say that they hold ids or codes, not quantities."""

import re

import numpy as np

from fedpoint.data.tables.table import Column

_PERSON = re.compile(
    r"(patient|pat|pt|subject|subj|participant|person|member|customer|client|user|employee|student)"
    r"(?P<id> ?(id|no|nr|nbr|num|number|key|code|name))?"
    r"|name|(?P<personal>(first|last|full|given|family|sur) ?name|id|mrn|ssn)"
)
_RECORD = re.compile(
    r"index|row|id .*|(.* )?(id|mrn|nr|nbr|key)|.* no|(visit|encounter|record|case|account)( ?num| ?number)?"
)
_CODE = re.compile(r"(.* )?(id|(?<!of )code|zip ?\d?|zipcode|postcode|postalcode|plz)")
_FEW_VALUES = 20
_MOST_CODES = 50


def _words(name: str) -> str:
    """Both PatientID and patient_id give "patient id"."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\s_.-]+", " ", name).lower().strip()


def is_id(column: Column) -> bool:
    """A person's id would name those with many rows. In a sorted file, a row's id gives the label away."""
    words = _words(column.name)
    person, record = _PERSON.fullmatch(words), _RECORD.fullmatch(words)
    if person and (person["id"] or person["personal"]):
        return True
    if not (person or record) or column.kind == "date":
        return False
    values = column.values[column.present()]
    most = _FEW_VALUES if person else max(_FEW_VALUES, len(values) / 2)
    if words.endswith(" id"):
        most = min(most, _MOST_CODES)
    return bool((values % 1 == 0).all()) and len(np.unique(values)) > most


def is_code(column: Column) -> bool:
    return column.kind == "number" and bool(_CODE.fullmatch(_words(column.name)))
