"""Figures and tables as text."""

from .results import Figure, gain

UNITS = {"latency_us": "us", "gb_s": "GB/s", "messages_per_s": "M/s", "rss_mib": "MiB", "start_up_ms": "ms"}
MISSING = "-"


def digits(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def quantity(metric: str, value: float | None) -> str:
    if value is None:
        return MISSING
    return f"{digits(value / 1e6 if metric == 'messages_per_s' else value)} {UNITS[metric]}"


def cell(metric: str, figure: Figure | None) -> str:
    if figure is None:
        return MISSING
    return quantity(metric, figure.median) + f" \u00b1{figure.spread:.0%}" * (figure.samples > 1)


def ratio(metric: str, figure: Figure | None, base: Figure | None) -> float | None:
    return gain(metric, figure.median, base.median) if figure and base else None


def times(value: float | None) -> str:
    return MISSING if value is None else f"{digits(value)}x"


def verdict(target: str, met: bool | None) -> str:
    return target + {None: "", True: ": met", False: ": **missed**"}[met]


def section(title: str, heading: list[str], rows: list[list[str]], remark: str = "") -> list[str]:
    if not rows:
        return []
    lines = ["| " + " | ".join(row) + " |" for row in (heading, ["---"] * len(heading), *rows)]
    return ["", f"## {title}", "", *lines] + ["", remark] * bool(remark)
