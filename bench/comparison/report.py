"""Turns the raw results into Markdown and plots."""

from pathlib import Path

from . import cases, plot
from .cases import Case, Row
from .grid_report import GridReport
from .markdown import MISSING, UNITS, cell, quantity, ratio, section, times, verdict
from .results import Figure, Results, Unreadable, gain


class Report:
    def __init__(self, results: Results) -> None:
        self.results = results
        self.machine = results.select(part="machine")[0]
        self.limits = next(iter(results.select(part="limits")), None)
        self.ours = self.names("skua")

    def names(self, *kinds: str) -> list[str]:
        return [config["name"] for config in self.machine["configs"] if config["kind"] in kinds]

    def label(self, case: Case, config: str) -> str:
        return f"`{case.command(self.machine['memory'])}`" + f" ({config})" * (len(self.ours) > 1)

    def figure(self, part: str, config: str, case: Case, metric: str = "") -> Figure | None:
        return self.results.figure(metric or case.metric, part=part, config=config, case=case.command())

    def each_of_ours(self) -> list[str]:
        return self.ours or ["skua"]

    def limit_of(self, row: Row) -> float | None:
        if not self.limits:
            return None
        limit = float(self.limits[row.limit])
        is_time_at_rate = row.case.metric == "latency_us" and row.limit == "pipeline_gb_s"
        return row.case.size / limit / 1e3 if is_time_at_rate else limit

    def target_row(self, row: Row, config: str) -> list[str]:
        case, metric = row.case, row.case.metric
        stock, ours = self.figure("table", "stock", case), self.figure("table", config, case)
        best = self.results.best(metric, self.names("stock", "tuned"), part="table", case=case.command())
        limit, speed_up = self.limit_of(row), ratio(metric, ours, stock)
        share = gain(metric, ours.median, limit) if ours and limit else None
        if self.machine["memory"] == "host":
            target = MISSING
        elif row.gain:
            target = verdict(f"{row.gain:g}x", None if speed_up is None else speed_up >= row.gain)
        else:
            wanted = row.share or 0
            target = verdict(f"{wanted:.0%} of the limit", None if share is None else share >= wanted)
        tuned = MISSING
        if best and self.names("tuned"):
            tuned = "the defaults" if best[0] == "stock" else f"{cell(metric, best[1])} ({best[0]})"
        return [self.label(case, config), cell(metric, stock), tuned, cell(metric, ours), times(speed_up),
                times(ratio(metric, ours, best[1] if best else None)),
                quantity(metric, limit) + (f" ({share:.0%})" if share else ""), target]

    def table(self) -> list[str]:
        rows = [self.target_row(row, config) for row in cases.ROWS for config in self.each_of_ours()
                if self.results.select(part="table", case=row.case.command())]
        heading = ["Case", "Stock", "Stock, tuned", "skua", "Against stock", "Against tuned",
                   "Limit (reached)", "Target"]
        return section("Speed", heading, rows, "Medians, \u00b1 half the range of the samples.")

    def memory(self) -> list[str]:
        rows = []
        for row in cases.ROWS:
            for config in self.each_of_ours():
                stock, ours = (self.figure("memory", name, row.case, "rss_mib") for name in ("stock", config))
                if row.max_rss_mib and (stock or ours):
                    met = ours.median <= row.max_rss_mib if ours else None
                    rows.append([self.label(row.case, config), cell("rss_mib", stock), cell("rss_mib", ours),
                                 verdict(f"{row.max_rss_mib} MiB", met)])
        return section("Peak resident memory of the larger process", ["Case", "Stock", "skua", "Target"], rows)

    def harm(self) -> list[str]:
        rows = []
        for config in self.ours:
            for case in cases.UNHARMED:
                stock, ours = self.figure("harm", "stock", case), self.figure("harm", config, case)
                speed = ratio(case.metric, ours, stock)
                if stock or ours:
                    met = None if speed is None else speed >= 1 - cases.HARM_TOLERANCE
                    rows.append([self.label(case, config), cell(case.metric, stock), cell(case.metric, ours),
                                 times(speed), verdict(f"within {cases.HARM_TOLERANCE:.0%}", met)])
            case = cases.UNHARMED[0]
            stock, ours = self.figure("harm", "stock", case), self.figure("unhooked", config, case)
            if ours:
                rows.append([self.label(case, config) + ", skua without allocation hooks", cell(case.metric, stock),
                             cell(case.metric, ours), times(ratio(case.metric, ours, stock)), MISSING])
            stock, ours = (self.results.figure("start_up_ms", part="harm", config=c) for c in ("stock", config))
            if stock and ours:
                growth, most = ours.median - stock.median, cases.START_UP_TOLERANCE_MS
                rows.append(["start-up, `ucx_info -w -u t`", cell("start_up_ms", stock), cell("start_up_ms", ours),
                             f"{growth:+.0f} ms", verdict(f"under +{most} ms", growth < most)])
        return section("skua loaded, no `UCX_TLS`", ["Case", "Stock", "With skua", "Change", "Target"], rows)

    def compute(self) -> list[str]:
        rows = []
        for case in dict.fromkeys(Case(r["test"], r["size"]) for r in self.results.select(part="compute")):
            for config in self.each_of_ours():
                row = [self.label(case, config)]
                for name in ("stock", config):
                    kernels = self.figure("compute", name, case, "compute_speed")
                    row += [cell(case.metric, self.figure("compute", name, case)),
                            f"{kernels.median:.0%}" if kernels else MISSING]
                rows.append(row)
        return section("Beside kernels that fill the GPU", ["Case", "Stock", "Kernels", "skua", "Kernels"], rows,
                       "One process runs 1 ms kernels back to back; their speed is against their speed alone.")

    def points(self, test: str, metric: str, config: str) -> plot.Points:
        found = {case.size: self.figure("curves", config, case, metric) for case in cases.curve(test, 1 << 40)}
        return {size: figure.median for size, figure in found.items() if figure}

    def limit_points(self, metric: str, sizes: set[int]) -> plot.Points:
        if not self.limits:
            return {}
        rate = self.limits["pipeline_gb_s"]
        if metric == "gb_s":
            return {size: min(rate, size * self.limits["copies_per_s"] / 1e9) for size in sizes}
        return {size: max(self.limits["hop_us"], size / rate / 1e3) for size in sizes}

    def curves(self, folder: Path) -> list[str]:
        lines = []
        for name, test, metric in (("latency", "tag_lat", "latency_us"), ("bandwidth", "tag_bw", "gb_s")):
            series = {c: found for c in self.names("stock", "skua") if (found := self.points(test, metric, c))}
            if not series:
                continue
            title = f"{name.capitalize()}: {test} -m {self.machine['memory']}"
            limit = self.limit_points(metric, {size for points in series.values() for size in points})
            (folder / f"{name}.svg").write_text(plot.chart(title, UNITS[metric], series, limit), encoding="utf-8")
            lines += ["", f"![{title}]({name}.svg)"]
            stock = series.get("stock", {})
            for config in self.ours:
                gains = {size: gain(metric, value, stock[size])
                         for size, value in series.get(config, {}).items() if size in stock}
                slower = [f"{cases.size_text(size)} ({times(value)})" for size, value in gains.items()
                          if value < 1 - cases.CURVE_TOLERANCE]
                if gains:
                    lines += ["", f"{config} is {times(min(gains.values()))} to {times(max(gains.values()))} as fast as"
                              f" stock. Sizes more than {cases.CURVE_TOLERANCE:.0%} slower: {', '.join(slower) or 'none'}."]
        return ["", "## Against size", *lines] if lines else []

    def remarks(self) -> list[str]:
        checked = sum(record["cases"] for record in self.results.select(part="verify"))
        lines = [f"`skua_perftest --verify` found every byte right in {checked} cases."] * bool(checked)
        lines += [record["text"] for record in self.results.select(part="note")]
        lines += dict.fromkeys(f"**Failed** in `{record['during']}` ({record['config']}): {record['text']}"
                               for record in self.results.select(part="failure"))
        return ["", "## Checks", "", *(f"- {line}" for line in lines)] if lines else []

    def settings(self) -> list[str]:
        rows = [[config["name"], " ".join(f"`{name}={value}`" for name, value in config["environment"].items()
                                          if name != "UCX_MODULE_DIR")]
                for config in self.machine["configs"]]
        return section("Settings", ["Name", "Environment"], rows)

    def introduction(self) -> list[str]:
        where = "one host" if self.machine["memory"] == "host" else "one GPU"
        gpu = f" The driver calls that GPU \"{self.limits['gpu']}\"." if self.limits else ""
        return ["", "# The staged route", "",
                f"Timed with `{self.machine['timer']}`, between two processes that share {where}.{gpu}"]

    def title(self) -> list[str]:
        return ["# Stock UCX and skua", "", f"`{self.machine['command']}` on {self.machine['text']}.", "",
                "No figure comes from a NIC. GB is 10^9 bytes."]


def write(results: Results, folder: Path) -> str:
    """Gives the Markdown, or the summary where there is only the grid."""
    try:
        report, grid = Report(results), GridReport(results)
        staged = [*report.table(), *report.memory(), *report.curves(folder), *report.compute(), *report.harm()]
        lines = [*report.title(), *report.remarks(), *grid.markdown(folder)]
        if staged or not grid.sides:
            lines += [*report.introduction(), *staged, *report.settings()]
        files = {"report.md": "\n".join(lines) + "\n"}
        if grid.sides:
            files |= {"grid.json": grid.as_json(), "summary.txt": grid.summary()}
    except (ArithmeticError, KeyError, TypeError, ValueError) as error:
        raise Unreadable(f"a result lacks a field or has a wrong value in one: {error!r}") from error
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    return files["summary.txt" if grid.sides and not staged else "report.md"]
