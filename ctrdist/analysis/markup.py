"""The report's tables and charts. All text is escaped, as Plotly too parses HTML tags."""

import html
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import plotly.graph_objects as go

Series = tuple[Sequence[Any], Sequence[Any]]
_COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555"
"""Okabe and Ito's, which colour-blind readers can tell apart."""
_GRID = {"gridcolor": "#eceef2", "zeroline": False, "automargin": True}


def table(rows: Iterable[dict[str, Any]]) -> str:
    def cell(value: Any) -> str:
        text = {float: "{:,.4f}", int: "{:,}"}.get(type(value), "{}").format(value)
        return html.escape("" if value is None else text)

    rows = list(rows)
    names = list(dict.fromkeys(name for row in rows for name in row))
    head = "".join(f"<th>{cell(name)}</th>" for name in names)
    body = "".join(f"<tr>{''.join(f'<td>{cell(r.get(n))}</td>' for n in names)}</tr>" for r in rows)
    return body and f'<div class="table"><table><tr>{head}</tr>{body}</table></div>'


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
    for number, (name, (xs, ys)) in enumerate(series.items()):
        style = {
            "name": _text(name),
            "marker_color": _COLOURS[number % len(_COLOURS)],
            "y": list(ys),
        }
        if xs and bars:
            figure.add_bar(x=[_text(str(value)) for value in xs], **style)
        elif xs:
            figure.add_scatter(
                x=list(xs), mode="lines" if len(xs) > 30 else "lines+markers", **style
            )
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
    options = {"full_html": False, "include_plotlyjs": False, "default_height": "300px"}
    plot = figure.to_html(config={"displayModeBar": False, "responsive": True}, **options)
    return f"<figure><figcaption>{html.escape(title)}</figcaption>{plot}</figure>"


def _text(text: str) -> str:
    return html.escape(text, quote=False)
