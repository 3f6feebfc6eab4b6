"""A self-contained HTML report with metric tiles, paragraphs, tables and plots."""

import base64
import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import matplotlib
from cycler import cycler
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure

COLOURS = ("#0b6b74", "#c2410c", "#5b5bd6", "#a16207", "#be185d", "#52606d")
STYLE = Markup("""
body{font:15px/1.55 "Segoe UI",-apple-system,Roboto,"Liberation Sans",sans-serif;color:#16232e;
background:#f3f5f7;margin:0}
header{background:#0d2530;color:#fff;padding:32px max(32px,50% - 500px)}header p{color:#a9c3cb;margin:4px 0 0}
main{max-width:1000px;margin:24px auto;padding:8px 32px 32px;background:#fff;border-radius:10px}
h1{font-size:26px;margin:0}h2{font-size:20px;margin:32px 0 10px}h3{font-size:15px;margin:26px 0 6px}p{max-width:80ch}
table{border-collapse:collapse;width:100%;font-size:13.5px;font-variant-numeric:tabular-nums;margin:8px 0 16px}
th,td{padding:7px 10px;border-bottom:1px solid #e6eaee;text-align:right}th{color:#52606d;background:#f7f9fa}
th:first-child,td:first-child{text-align:left}
dl{display:flex;flex-wrap:wrap;gap:12px}
dl div{flex:1 1 150px;border:1px solid #dde3e8;border-radius:8px;padding:10px 14px}
dt{color:#52606d;font-size:13px}dd{margin:0;font-size:22px;font-weight:600}
dd small{display:block;font-size:12.5px;font-weight:400;color:#52606d}
figure{display:inline-block;vertical-align:top;width:min(100%,480px);margin:8px 16px 8px 0}img{width:100%}
figcaption,footer{color:#52606d;font-size:13px}footer{text-align:center;margin-bottom:32px}
.gallery{display:grid;grid-template-columns:repeat(auto-fill,minmax(180px,1fr));gap:12px}
.gallery figure{margin:0;overflow-wrap:anywhere}
.gallery.wide{grid-template-columns:1fr}.gallery.wide figure{width:100%}
.verdict{max-width:none;padding:12px 16px;border-radius:8px;background:#fdeeea;color:#8f2410}
.verdict.passed{background:#e6f5ec;color:#14602f}
@media print{body{background:none}main{border:0}header{background:none;color:inherit}figure,tr{break-inside:avoid}}
""")
PAGE_TEMPLATE = Markup(
    '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    "<title>{title}</title><style>{style}</style><header><h1>{title}</h1><p>{subtitle}</p></header>"
    "<main>{body}</main><footer>mammocad is not a certified medical device.</footer></html>\n"
)


class HtmlReport:
    """Each `add_*` method appends a block. All arguments are escaped as text."""

    def __init__(self, title: str, subtitle: str = "") -> None:
        self.title, self.subtitle = title, subtitle
        self._blocks: list[Markup] = []

    def add_heading(self, text: str, level: int = 2) -> None:
        self._blocks.append(_create_element(f"h{level}", text))

    def add_paragraph(self, text: str) -> None:
        self._blocks.append(_create_element("p", text))

    def add_verdict(self, text: str, *, passed: bool) -> None:
        self._blocks.append(Markup('<p class="verdict {}">{}</p>').format("passed" if passed else "failed", text))

    def add_metric_tiles(self, metrics: Iterable[tuple[str, str, str]]) -> None:
        """Append a row of tiles from (name, value, note) tuples."""
        tile = Markup("<div><dt>{}</dt><dd>{}<small>{}</small></dd></div>")
        self._blocks.append(_create_element("dl", *(tile.format(*metric) for metric in metrics)))

    def add_table(self, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        header_row = _create_element("tr", *(_create_element("th", column) for column in columns))
        body = (_create_element("tr", *(_create_element("td", cell) for cell in row)) for row in rows)
        self._blocks.append(_create_element("table", header_row, *body))

    @contextmanager
    def add_plot(self, caption: str, x_label: str = "", y_label: str = "") -> Iterator[Axes]:
        """Yield axes to draw on, and append the plot when the context exits."""
        with matplotlib.rc_context(
            {
                "axes.prop_cycle": cycler(color=COLOURS),
                "axes.spines.top": False,
                "axes.spines.right": False,
                "axes.grid": True,
                "axes.axisbelow": True,
                "grid.color": "#e6eaee",
                "font.size": 9,
                "legend.frameon": False,
                "text.parse_math": False,
            }
        ):
            figure = Figure(figsize=(5, 3.5), layout="constrained")
            axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
            yield axes
            if axes.get_legend_handles_labels()[0] and not axes.get_legend():
                axes.legend()
            figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
        image_template = Markup('<img alt="{}" src="data:image/svg+xml;base64,{}">')
        image_element = image_template.format(caption, base64.b64encode(svg.getvalue()).decode())
        self._blocks.append(_create_element("figure", image_element, _create_element("figcaption", caption)))

    def add_gallery(self, images: Iterable[tuple[bytes, str]], *, wide: bool = False) -> None:
        """Append a grid of thumbnails from (JPEG bytes, caption) tuples; with `wide`, one in each row."""
        tile = Markup('<figure><img alt="" src="data:image/jpeg;base64,{}"><figcaption>{}</figcaption></figure>')
        tiles = (tile.format(base64.b64encode(jpeg).decode(), caption) for jpeg, caption in images)
        classes = "gallery wide" if wide else "gallery"
        self._blocks.append(Markup('<div class="{}">{}</div>').format(classes, Markup().join(tiles)))

    def render_html(self) -> str:
        page = PAGE_TEMPLATE.format(
            title=self.title, subtitle=self.subtitle, style=STYLE, body=Markup("\n").join(self._blocks)
        )
        return str(page)

    def write_file(self, path: Path) -> None:
        path.write_text(self.render_html(), "utf-8")


def _create_element(tag: str, *children: object) -> Markup:
    return Markup("<{0}>{1}</{0}>").format(tag, Markup().join(children))  # type: ignore[arg-type]
