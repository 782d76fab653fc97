"""An HTML page that needs nothing else: it has no scripts, and its figures are embedded."""

import base64
import html
from pathlib import Path

from matplotlib.figure import Figure

from nanochat_jax.errors import require
from nanochat_jax.files.storage import write_atomically
from nanochat_jax.reports.style import render
from nanochat_jax.runtime.console import numeric_columns, printable

PAGE = "report.html"
FORMATS = ("png", "svg")
PIXELS_PER_INCH = 108
RELOAD_SECONDS = 5
RELOAD = f'<meta http-equiv="refresh" content="{RELOAD_SECONDS}">'
LIVE_NOTICE = "<p>This page reloads itself while the runs train.</p>"
HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="generator" content="nanochat-jax">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: white;
  max-width: 68rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word; }
h2 { font-size: 1.15rem; margin: 2.2rem 0 .6rem; }
figure { margin: 1.2rem 0; }
img { max-width: 100%; }
figcaption { color: #555; font-size: .9rem; }
.table { overflow-x: auto; }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem .5rem; text-align: left; border-bottom: 1px solid #e4e4e4; }
th { border-color: #888; }
.number { text-align: right; }
td.number { white-space: nowrap; }
.warning { background: #fff6df; border-left: 4px solid #e69f00; padding: .4rem .8rem; }
pre { white-space: pre-wrap; background: #f5f5f5; padding: .6rem .8rem; margin-top: 0; }
</style>
"""


class Page:
    """An HTML page that is built from top to bottom. Every method escapes the text it takes."""

    def __init__(self, title: str, is_live: bool = False) -> None:
        heading = f"<title>{_escape(title)}</title>\n<h1>{_escape(title)}</h1>"
        self._parts = [HEAD, RELOAD, heading, LIVE_NOTICE] if is_live else [HEAD, heading]
        self._figures: dict[str, Figure] = {}

    def add(self, tag: str, text: str) -> None:
        self._parts.append(f"<{tag}>{_escape(text)}</{tag}>")

    def warn(self, text: str) -> None:
        self._parts.append(f'<p class="warning">{_escape(text)}</p>')

    def table(self, rows: list[list[str]]) -> None:
        """Adds a table, whose first row is the header."""
        classes = [' class="number"' if is_numeric else "" for is_numeric in numeric_columns(rows)]
        self._parts.append('<div class="table"><table>')
        for index, row in enumerate(rows):
            tag = "th" if index == 0 else "td"
            cells = [
                f"<{tag}{css_class}>{_escape(cell)}</{tag}>"
                for cell, css_class in zip(row, classes, strict=True)
            ]
            self._parts.append(f"<tr>{''.join(cells)}</tr>")
        self._parts.append("</table></div>")

    def figure(self, name: str, figure: Figure, caption: str) -> None:
        self._figures[name] = figure
        image = "data:image/svg+xml;base64," + base64.b64encode(render(figure, "svg")).decode()
        self._parts.append(
            f'<figure><img src="{image}" alt="Figure: {_escape(name)}" '
            f'width="{figure.get_figwidth() * PIXELS_PER_INCH:.0f}">'
            f"<figcaption>{_escape(caption)}</figcaption></figure>"
        )

    def write(self, path: Path, formats: tuple[str, ...]) -> None:
        """Writes the page, and each figure in each format to a folder named after the page."""
        folder = path.with_name(f"{path.stem}-figures")
        path.parent.mkdir(parents=True, exist_ok=True)
        for name, figure in self._figures.items():
            for kind in formats:
                folder.mkdir(exist_ok=True)
                write_atomically(folder / f"{name}.{kind}", render(figure, kind))
        write_atomically(path, "\n".join(self._parts) + "\n</html>\n")


def page_path(out: Path) -> Path:
    """Returns where the page goes, given a file or a folder. Only a report may be replaced."""
    is_page = out.suffix.lower() in (".html", ".htm") and not out.is_dir()
    require(is_page or not out.is_file(), f"{out} is a file. Give --out a folder or a .html name.")
    path = out if is_page else out / PAGE
    if path.exists():
        require(_is_report(path), f"{path} isn't a report. Choose another --out.")
    return path


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return b'name="generator" content="nanochat-jax"' in file.read(len(HEAD))


def _escape(text: str) -> str:
    return html.escape(printable(text).encode(errors="backslashreplace").decode())
