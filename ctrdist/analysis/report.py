"""`ctrdist report`: one HTML page that compares runs. It embeds Plotly, so it works offline."""

import html
import re
from collections.abc import Sequence
from importlib import resources
from string import Template

from plotly.offline import get_plotlyjs

from ctrdist import storage
from ctrdist.analysis import report_charts, report_tables
from ctrdist.analysis.conclusion import conclusion
from ctrdist.analysis.runs import read_runs


def is_page(source: storage.Source) -> bool:
    return b"<title>ctrdist report</title>" in source.read_at(2**10, 0)


def page(run_dirs: Sequence[str]) -> str:
    runs = read_runs(run_dirs)
    sections = {
        "Checks of the updates": report_tables.findings(runs),
        "Results": report_tables.results(runs),
        "Updates": report_charts.updates(runs),
        "Learning": report_charts.learning(runs),
        "Ranking and calibration": report_charts.curves(runs),
        "Slices and fields": report_charts.slices(runs) + report_charts.importance(runs),
        "Why the first rows are first": "".join(map(report_charts.explanation, runs)),
        "Speed": report_charts.speed(runs),
        "Job keys that differ": report_tables.differences(runs),
        "Placement of the tables": "".join(report_tables.placement(run) for run in runs),
    }
    body = "".join(
        f"<h2>{title}</h2><section>{content}</section>"
        for title, content in sections.items()
        if content
    )
    headline, *details = map(_as_html, conclusion(runs))
    template = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    return Template(template).substitute(
        plotly=get_plotlyjs(),
        headline=headline,
        details="".join(f"<p>{sentence}</p>" for sentence in details),
        body=body,
    )


def _as_html(sentence: str) -> str:
    return re.sub("`(.*?)`", r"<code>\1</code>", html.escape(sentence))
