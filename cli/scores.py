"""What the two `evaluate` commands share: their options, and their results as a table, CSV or JSON."""

import csv
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from ..core.errors import InputError
from ..core.wording import count
from . import console

if TYPE_CHECKING:
    from ..pipelines import AgreementResult, ScoreResult

Csv = Annotated[bool, Option("--csv", help="Print the table as CSV.")]
Lpips = Annotated[
    Literal["vgg", "alex", "none"] | None,
    Option("--lpips", metavar="NETWORK", help="vgg (the default), alex or none. Needs the lpips extra."),
]
Out = Annotated[Path | None, Option("--out", "-o", metavar="DIR", help="Keep the scored pictures here.")]
FitQuality = Annotated[
    Literal["draft", "standard", "high"] | None,
    Option("--quality", metavar="QUALITY", help="Of the fits: draft, standard (the default) or high."),
]
Gaussians = Annotated[
    int | None, Option("--gaussians", metavar="N", min=100, help="The most that a fit uses.")
]
Resolution = Annotated[
    int | None, Option("--resolution", metavar="PIXELS", min=32, help="The longer side to reduce photos to.")
]
Steps = Annotated[int | None, Option("--steps", metavar="N", min=1, help="How many steps a fit takes.")]

_WORST = 10  # photos in the table of disagreement
_COLUMNS = {  # a record's key, to its heading and its numbers' format
    "psnr": ("PSNR", ".2f"),
    "ssim": ("SSIM", ".3f"),
    "lpips": ("LPIPS", ".3f"),
    "psnr_cc": ("PSNR CC", ".2f"),
    "ssim_cc": ("SSIM CC", ".3f"),
    "lpips_cc": ("LPIPS CC", ".3f"),
    "seconds": ("Seconds", ",.0f"),
    "overlaps": ("Overlaps", ","),
    "difference": ("Difference", ".1f"),
    "stops": ("Stops", "+z.2f"),
    "flicker": ("Flicker", ".1f"),
}

Record = dict[str, Any]


def given(**options: Any) -> dict[str, Any]:
    """The options that the user passed."""
    return {name: value for name, value in options.items() if value is not None and value is not False}


def refuse(options: dict[str, Any], reason: str) -> None:
    """Rather than ignore options that belong to another kind of evaluation."""
    if options:
        raise InputError(f"--{next(iter(options)).replace('_', '-')}: {reason}")


def check_format(as_json: bool, as_csv: bool) -> None:
    if as_json and as_csv:
        raise InputError("--json and --csv: choose one")


def show_scores(result: "ScoreResult", *, as_json: bool, as_csv: bool, quiet: bool) -> None:
    records: list[Record] = []
    for row in result.rows:
        if row.seconds is None:  # two folders
            records += [{"name": name} | asdict(scores) for name, scores in row.photos.items()]
        records.append({"name": row.name} | asdict(row.scores) | given(seconds=row.seconds))
    protocol = result.protocol + (f"; LPIPS with {result.lpips}" if result.lpips else "")
    if as_csv:
        _write_csv(records, result, protocol)
    elif not as_json:
        _print_table(records, [*_footer(result, protocol), "CC: after a per-channel affine colour fit"])
    console.finish(result, [], as_json=as_json, quiet=quiet)


def show_agreement(result: "AgreementResult", *, as_json: bool, as_csv: bool, quiet: bool) -> None:
    records = [asdict(photo) for photo in result.photos]
    if as_csv:
        _write_csv(records, result, result.protocol)
    elif not as_json:
        _print_table(records[:_WORST], [*_footer(result, result.protocol), *_verdict(result)])
    console.finish(result, [], as_json=as_json, quiet=quiet)


def _verdict(result: "AgreementResult") -> Iterator[str]:
    flicker = "none, as the photos are no sequence" if result.flicker is None else f"{result.flicker:.1f}"
    yield f"Difference: {result.difference:.1f}. Flicker: {flicker}."
    if result.disagreeing:
        share = f"{len(result.disagreeing):,} of {count(len(result.photos), 'photo')}"
        yield f"Visibly off: {share}, the worst first above. `chroma harmonize` should help."
    else:
        yield "The photos agree: harmonizing would change little."


def _footer(result: "ScoreResult | AgreementResult", protocol: str) -> list[str]:
    return [f"Protocol: {protocol}", f"Split: {result.split}", f"Size: {result.size}"]


def _print_table(records: Sequence[Record], footer: Sequence[str]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    keys = [key for key in records[0] if key != "name"]
    table = Table("", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for key in keys:
        table.add_column(_COLUMNS[key][0], justify="right")
    for record in records:
        cells = ("n/a" if record[key] is None else format(record[key], _COLUMNS[key][1]) for key in keys)
        table.add_row(Text(console.one_line(record["name"])), *cells)
    Console(width=10_000, highlight=False).print(table)  # so wide that no name or number is ever cut
    for text in ("", *footer):
        console.line(text)


def _write_csv(records: Sequence[Record], result: "ScoreResult | AgreementResult", protocol: str) -> None:
    """Every line names its split, size and protocol, so that several files can be joined."""
    origin = {"split": result.split, "size": result.size, "protocol": protocol}
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow([*records[0], *origin])
    writer.writerows([map(_cell, (record | origin).values()) for record in records])


def _cell(value: object) -> object:
    """A spreadsheet would run a name that starts like a formula."""
    if isinstance(value, str):
        text = console.one_line(value)
        return f"'{text}" if text.lstrip().startswith(tuple("=+-@")) else text
    return round(value, 4) if isinstance(value, float) else value
