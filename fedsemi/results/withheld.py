"""What may be passed on of a message that comes as plain text, and so may quote the user's data."""

import re

from fedsemi.core.notes import Note
from fedsemi.core.records import Finding

_ASK = "The terminal shows it, as does a report with report.show_data = true."
# fedsemi's own sentences about training, which hold only figures.
_PLAIN_FAILURES = ("Training diverged: ", "Every trial of ")
# The notes that quoted the data before results kept two wordings. A column's name is a cell if there was no header.
_OLD_NOTES = {
    "Column ": "A column has texts that differ only in letter case or the like, which are kept apart.",
    "The label ": "A label that reads like a missing value is a class.",
    "Not used: ": "Some of the source's entries are not used.",
    "Numbers, with ": "Some columns are numbers, with the reference mean where missing.",
    "Text, with ": "Some columns are text, with the categories that recur in the reference share.",
    "Left out, having ": "Some columns are left out, having no number or recurring text in the reference share.",
}
_METRIC_NAMES = re.compile(r"(?<=^The server releases ).*(?= with no noise added)", re.DOTALL)


def failure_note(message: str) -> Note:
    """Any other failure may come from users' code or a library, which quote what they like."""
    if message.startswith(_PLAIN_FAILURES):
        return Note(message)
    return Note(f"The reason is left out, since it may quote the data. {_ASK}", message)


def old_note(stored: str) -> Note:
    return next((Note(text, stored) for start, text in _OLD_NOTES.items() if stored.startswith(start)), Note(stored))


def without_metric_names(finding: Finding) -> Finding:
    """Metrics are often named after a class or a client, like `recall_melanoma`."""
    return Finding(kind=finding.kind, message=_METRIC_NAMES.sub("metrics", finding.message))
