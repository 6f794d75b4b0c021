"""Tables and charts as HTML. All text is escaped, as Plotly too parses HTML tags."""

import html
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import plotly.graph_objects as go

TableRow = dict[str, object]
"""The value under each heading."""

_COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555"
"""Okabe and Ito's, which colour-blind readers can tell apart."""
_GRID = {"gridcolor": "#eceef2", "zeroline": False, "automargin": True}
_MOST_MARKERS = 30


class Series(NamedTuple):
    xs: Sequence[float | str] = ()
    ys: Sequence[float | None] = ()


def table(rows: Sequence[TableRow]) -> str:
    """Empty if there are no rows."""
    if not rows:
        return ""
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    lines = [_row("th", headings)]
    for row in rows:
        lines.append(_row("td", [row.get(heading) for heading in headings]))
    return f'<div class="table"><table>{"".join(lines)}</table></div>'


def _row(tag: str, values: Sequence[object]) -> str:
    cells = "".join(f"<{tag}>{html.escape(_formatted(value))}</{tag}>" for value in values)
    return f"<tr>{cells}</tr>"


def _formatted(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:,.4f}"
    if isinstance(value, int):
        return f"{value:,}"
    return str(value)


def chart(
    title: str,
    x: str,
    y: str,
    series: Mapping[str, Series],
    bars: bool = False,
    diagonal: bool = False,
) -> str:
    """Lines or bars, one colour to each name. Empty if no series has a point."""
    figure = go.Figure(layout={"template": "none", "showlegend": len(series) > 1})
    for number, (name, points) in enumerate(series.items()):
        if not points.xs:
            continue
        style = {"name": _text(name), "marker_color": _COLOURS[number % len(_COLOURS)]}
        if bars:
            names = [_text(str(value)) for value in points.xs]
            figure.add_bar(x=names, y=list(points.ys), **style)
        else:
            mode = "lines" if len(points.xs) > _MOST_MARKERS else "lines+markers"
            figure.add_scatter(x=list(points.xs), y=list(points.ys), mode=mode, **style)
    if not figure.data:
        return ""
    if diagonal:
        end = max(max(*trace.x, *trace.y) for trace in figure.data)
        figure.add_shape(type="line", x0=0, y0=0, x1=end, y1=end, line={"dash": "dot", "width": 1})
    figure.update_layout(
        font={"family": "system-ui, sans-serif", "color": "#445"},
        legend={"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
        margin={"l": 10, "r": 10, "t": 30, "b": 10},
    )
    figure.update_xaxes(title=_text(x), type="category" if bars else "linear", **_GRID)
    figure.update_yaxes(title={"text": _text(y), "standoff": 10}, **_GRID)
    plot = figure.to_html(
        config={"displayModeBar": False, "responsive": True},
        full_html=False,
        include_plotlyjs=False,
        default_height="300px",
    )
    return f"<figure><figcaption>{html.escape(title)}</figcaption>{plot}</figure>"


def _text(text: str) -> str:
    return html.escape(text, quote=False)
