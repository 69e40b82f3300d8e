"""Results as text for people."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING

import click

from dflash_pipeline.common.console import human_size

if TYPE_CHECKING:
    from dflash_pipeline.common.cache.summary import CacheSummary
    from dflash_pipeline.extract.regenerate.command import Regenerated
    from dflash_pipeline.train.command import Trained
    from dflash_pipeline.train.evaluate.command import Evaluation
    from dflash_pipeline.train.run.export import Exported

    from .doctor import Diagnosis

SHOWN_DIVERGENCES = 5


def table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip_longest(*rows, fillvalue="")]
    for row in rows:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())


def cache(summary: CacheSummary) -> None:
    from dflash_pipeline.common.cache.summary import describe_agreement

    counts, dry = summary.counts, summary.bytes_by_codec is not None
    state = "complete" if summary.complete else "damaged" if summary.damaged else "unfinished"
    listed = f", listed in {summary.url}/meta/rejected.jsonl" if summary.rejected and not dry else ""
    rows = [
        ("Cache", f"{summary.url} ({'dry run' if dry else state})"),
        ("Target", f"{summary.target}, layers {','.join(map(str, summary.layers))}"),
        ("Size", f"{human_size(summary.bytes)} as {summary.codec}"),
        ("Shards", f"{summary.shards:,}" if dry else f"{summary.shards_done:,} of {summary.shards:,} filled"),
        ("Samples", f"{summary.samples:,} from {counts['rows']:,} rows; {summary.validation_samples:,} held out"),
        ("Tokens", f"{summary.tokens:,}, of which {counts['answer_tokens']:,} are supervised"),
        ("Rejected", f"{summary.rejected:,} rows{listed}"),
        ("Split", f"{counts['split']:,} conversations, adding {counts['split_tokens']:,} tokens to --turns last"),
        ("Truncated", f"{counts['truncated']:,} samples cut and {counts['dropped']:,} dropped by --max-length, "
                      f"which loses {counts['answer_tokens_lost']:,} answer tokens"),
    ]  # fmt: skip
    notes = {
        "cut_off": ("Cut off", "answers were unfinished in the data, and have no end token"),
        "unrendered_reasoning": ("Reasoning", "answers lost theirs, because the template does not render it"),
        "unrendered_calls": ("Tool calls", "answers are unsupervised, because the template does not render calls"),
    }
    rows += [(title, f"{counts[key]:,} {text}") for key, (title, text) in notes.items() if counts[key]]
    if summary.length_percentiles and summary.bytes_by_codec:
        rows.append(("Lengths", ", ".join(f"{p} {n:,}" for p, n in summary.length_percentiles.items())))
        rows.append(("By codec", ", ".join(f"{codec} {human_size(n)}" for codec, n in summary.bytes_by_codec.items())))
        rows.append(("Free space", "unknown" if summary.free_bytes is None else human_size(summary.free_bytes)))
    if summary.agreement is not None:
        rows.append(("Agreement", describe_agreement(summary.agreement)))
    table(rows)
    for sample in summary.shown:
        click.echo(f"\n{sample.source}:{sample.line} (supervised tokens are in ⟦ ⟧)")
        spans = (click.style(f"⟦{text}⟧", fg="green", bold=True) if on else text for text, on in sample.spans)
        click.echo("".join(spans))


def regenerated(result: Regenerated) -> None:
    click.echo(f"{result.out} has {result.rows:,} conversations; {result.cut_off:,} end at --max-new-tokens.")
    if result.rejected:
        click.echo(f"{result.rejected:,} rejected rows are listed in {result.out}.rejected.jsonl.")


def trained(result: Trained) -> None:
    if result.exported:
        exported(result.exported)
    if forecast := result.forecast:
        size, kept = forecast.checkpoint_bytes, forecast.checkpoints_kept
        table([
            ("Time", f"{forecast.hours:,.2f} hours: {result.steps:,} steps of {forecast.seconds_per_step:.2f} s"),
            ("Peak memory", f"{human_size(forecast.peak_memory_bytes)} a device"),
            ("Checkpoints", f"{human_size(size)} each, and up to {kept} at once: {human_size(size * kept)}"),
        ])  # fmt: skip


def exported(result: Exported) -> None:
    click.echo(f"The drafter of step {result.step:,} is in {result.drafter}.")
    if result.acceptance_length is not None:
        click.echo(f"Its validation acceptance length is {result.acceptance_length:.3f}.")
    if result.initial_acceptance_length is not None and result.acceptance_length is not None:
        verdict = "helped" if result.acceptance_length > result.initial_acceptance_length else "did not help"
        unchanged = " The drafter is exported unchanged; --pick last gives the last step's." * (result.step == 0)
        click.echo(f"Fine-tuning {verdict}: step 0 had {result.initial_acceptance_length:.3f}.{unchanged}")
    for engine, command in result.commands.items():
        click.echo(f"\n# {engine}\n{command}")


def evaluation(result: Evaluation) -> None:
    drafters, verdicts = result.drafters, {True: "yes", False: "no", None: "n/a (sampled)"}
    slots = zip_longest(*([f"{share:.1%}" for share in drafter.by_slot] for drafter in drafters), fillvalue="")
    sources = dict.fromkeys(source for drafter in drafters for source in drafter.by_source)
    bands = sorted({band for drafter in drafters for band in drafter.by_context_length}, key=lambda b: (len(b), b))

    def cell(value: float | None) -> str:
        return "" if value is None else f"{value:.3f}"

    table([
        (f"{result.prompts:,} prompts", *(drafter.drafter for drafter in drafters)),
        *((f"Accepted up to slot {slot}", *shares) for slot, shares in enumerate(slots, 1)),
        *((source, *(cell(d.by_source.get(source)) for d in drafters)) for source in sources if len(sources) > 1),
        *((f"Context {band}", *(cell(d.by_context_length.get(band)) for d in drafters)) for band in bands),
        ("Best draft length here", *(str(drafter.best_draft_tokens) for drafter in drafters)),
        ("Identical output", *(verdicts[drafter.lossless] for drafter in drafters)),
        ("Speed-up", *(f"{drafter.speedup:.2f}x" for drafter in drafters)),
        ("Acceptance length", *(cell(drafter.acceptance_length) for drafter in drafters)),
    ])  # fmt: skip
    for drafter in (drafter for drafter in drafters if drafter.divergences):
        click.echo(f"\n{drafter.drafter}: {len(drafter.divergences)} answers differ from plain decoding. Rounding in")
        click.echo("bf16 explains logit margins up to about 0.25. The widest:")
        for found in sorted(drafter.divergences, key=lambda found: -found.margin)[:SHOWN_DIVERGENCES]:
            click.echo(f"  {found.source}:{found.line}, token {found.position}: margin {found.margin:.3f}")


def diagnosis(result: Diagnosis) -> None:
    for section in (result.versions, result.kernels, result.devices):
        table(list(section.items()))
        click.echo()
