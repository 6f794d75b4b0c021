"""Reads and drafts without preparing anything."""

from ctrdist.config.data import Data
from ctrdist.config.load import check_job
from ctrdist.config.yaml_text import parse_yaml
from ctrdist.formats.arrays import plain
from ctrdist.formats.parse import parse
from ctrdist.suggest.draft import draft_job
from ctrdist.suggest.reading import chunks_in


def raws_of(rows, wanted, data=None, **keys):
    data = data or Data(**keys)
    return [parse(chunk, wanted, "label") for chunk in chunks_in(rows, data, wanted)]


def read(rows, wanted, data=None, **keys):
    """Each wanted column as a list. A bad row is refused."""
    raws = raws_of(rows, wanted, data, **keys)
    for raw in raws:
        raw.refuse_bad_rows()
    return {
        name: [value for raw in raws for value in plain(raw.columns[name]).to_pylist()]
        for name in wanted
    }


def draft(path, folder, **given):
    """The job that `init` writes, and what it prints."""
    text, decisions, doubts = draft_job([str(path)], str(folder / "run"), [], None, given=given)
    notes = [*decisions, *(f"Unsure: {doubt}" for doubt in doubts)]
    return check_job(parse_yaml(text, "the draft"), "the draft"), "\n".join(notes)
