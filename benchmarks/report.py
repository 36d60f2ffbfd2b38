"""Records as Markdown tables, and as JSON."""

import json
import os
import platform
import re
import statistics
from dataclasses import asdict
from pathlib import Path

from benchmarks import survey, workloads
from benchmarks.cases import Record, Timing

MIN_MEASURABLE_BYTES = 10**6  # the kernel counts resident memory in batches of pages, so less is mostly noise


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 999.5 else f"{value:.3g}"


def format_duration(seconds: float) -> str:
    return f"{format_number(seconds * 1000)} ms" if seconds < 0.9995 else f"{format_number(seconds)} s"


def format_speedup(record: Record) -> str:
    ratio = record.compute_speedup()
    return f"{'> ' * record.is_lower_bound()}{format_number(ratio)}×" if ratio else ""


def format_timing(timing: Timing) -> str:
    if timing.seconds is None:
        return timing.failure or ""
    if timing.peak_bytes is None:
        return format_duration(timing.seconds)
    megabytes = format_number(timing.peak_bytes / 1e6) if timing.peak_bytes >= MIN_MEASURABLE_BYTES else "< 1"
    return f"{format_duration(timing.seconds)}, {megabytes} MB"


def format_target(record: Record) -> str:
    target, parts = record.target, []
    if target.ratio:
        ratio, status = record.compute_speedup(target.baseline), "not tested"
        if ratio and (ratio >= target.ratio or not record.is_lower_bound(target.baseline)):
            status = "met" if ratio >= target.ratio else "MISSED"
        if ratio and target.baseline:
            status += f" ({format_number(ratio)}×)"
        parts.append(f"{format_number(target.ratio)}× {target.baseline or ''}".strip() + f": {status}")
    if target.seconds and record.candidate.seconds:
        parts.append(
            f"{format_duration(target.seconds)}: {'met' if record.candidate.seconds <= target.seconds else 'MISSED'}"
        )
    return "; ".join(parts)


def format_scaling(record: Record) -> str:
    full_scale, tenth_scale = record.candidate, record.tenth_scale
    if not (tenth_scale and tenth_scale.seconds and full_scale.seconds):
        return (tenth_scale and tenth_scale.failure) or ""
    text = f"{format_number(full_scale.seconds / tenth_scale.seconds)}× time"
    if full_scale.peak_bytes and tenth_scale.peak_bytes and tenth_scale.peak_bytes >= MIN_MEASURABLE_BYTES:
        text += f", {format_number(full_scale.peak_bytes / tenth_scale.peak_bytes)}× memory"
    return text


def format_cells(record: Record, baselines: list[str]) -> dict[str, str]:
    row_count, seconds, peak_bytes = record.shape[0], record.candidate.seconds, record.candidate.peak_bytes or 0
    baseline_cells = {baseline.name: format_timing(baseline) for baseline in record.baselines}
    return {
        "Row": record.name,
        "Input": "{:,} × {:,}".format(*record.shape),
        "Clusters / noise": "{:,} / {:,}".format(*record.counts) if record.counts else "",
        "Checked against": record.checks,
        "gpudbscan": format_timing(record.candidate),
        "Bytes / point": format_number(peak_bytes / row_count) if peak_bytes >= MIN_MEASURABLE_BYTES else "",
        "Million points / s": format_number(row_count / seconds / 1e6) if seconds and "GPU" in record.table else "",
        **{name: baseline_cells.get(name, "") for name in baselines},
        "Ratio": format_speedup(record),
        "Target": format_target(record),
        "10× the points": format_scaling(record),
    }


def compute_geometric_mean(records: list[Record]) -> tuple[float, int] | None:
    """The mean ratio and how many rows it covers, where two or more count. A lower bound does not."""
    ratios = [
        ratio
        for record in records
        if record.in_mean and not record.is_lower_bound() and (ratio := record.compute_speedup())
    ]
    return (statistics.geometric_mean(ratios), len(ratios)) if len(ratios) > 1 else None


def get_worst_first_sort_key(record: Record) -> float:
    """Our failures sort first, and rows that no baseline finished last."""
    return 0 if record.candidate.failure else record.compute_speedup() or float("inf")


def group_by_table(records: list[Record]) -> dict[str, list[Record]]:
    tables: dict[str, list[Record]] = {}
    for record in records:
        tables.setdefault(record.table, []).append(record)
    tables.get(survey.TABLE, []).sort(key=get_worst_first_sort_key)
    return tables


def escape_markdown(text: str) -> str:
    """File names and error messages stay plain text. An underscore inside a word is not markup."""
    return re.sub(r"[\\`*\[\]|]|<(?! )|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def format_table(title: str, records: list[Record]) -> str:
    baselines = list(dict.fromkeys(baseline.name for record in records for baseline in record.baselines))
    rows = [format_cells(record, baselines) for record in records]
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    grid = [columns, ["---"] * len(columns), *([escape_markdown(row[column]) for column in columns] for row in rows)]
    blocks = [f"### {title}", "\n".join(f"| {' | '.join(line)} |" for line in grid)]
    if mean := compute_geometric_mean(records):
        target = workloads.MEAN_TARGETS.get(title)
        target_sentence = f" The target for the whole table is {target:g}×." if target else ""
        blocks.append(
            f"Geometric mean of {mean[1]} rows: {format_number(mean[0])}× the fastest baseline.{target_sentence}"
        )
    notes = [
        "- " + escape_markdown(f"{record.name}, {timing.name}: {timing.note}")
        for record in records
        for timing in (record.candidate, *record.baselines)
        if timing.note
    ]
    return "\n\n".join(blocks + ["\n".join(notes)] * bool(notes))


def format_report(records: list[Record], machine: str) -> str:
    legend = (
        f"{machine}. Times are medians. Memory is the peak on the host, result included, above the level with the"
        " input loaded and the code warm. The ratio is the fastest baseline's time over ours."
    )
    return "\n\n".join([*(format_table(title, rows) for title, rows in group_by_table(records).items()), legend])


def describe_machine() -> str:
    return f"{os.cpu_count()} cores, {platform.machine()} {platform.system()}, Python {platform.python_version()}"


def save_records(path: Path, records: list[Record], machine: str) -> None:
    path.write_text(json.dumps({"machine": machine, "records": [asdict(record) for record in records]}, indent=1))


def load_records(paths: list[Path]) -> tuple[list[Record], str]:
    """The records of several runs, where a later one replaces the same row of an earlier one."""
    runs = [json.loads(path.read_text()) for path in paths]
    records = (Record.from_json(fields) for run in runs for fields in run["records"])
    latest = {(record.table, record.name, record.shape): record for record in records}
    return list(latest.values()), "; ".join(dict.fromkeys(run["machine"] for run in runs))
