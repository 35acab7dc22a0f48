import pytest
from IPython.core.formatters import DisplayFormatter
from workloads import loader, mlp_job

import dryfit
from dryfit.report.text import as_text

STARVED = mlp_job(
    layers=30, width=2048, batch=2048, steps=10**6, loader=loader(cpu_seconds=0.6, samples_per_batch=2048)
)


@pytest.mark.parametrize(
    "workload", [STARVED, mlp_job(), mlp_job(covers="epoch"), mlp_job(covers="step"), mlp_job(width=200_000)]
)
def test_a_plan_is_ascii_within_80_columns_and_ten_rows(workload):
    result = dryfit.plan(workload)
    for text in (repr(result), as_text(result.page(everything=True))):
        assert text.isascii()
        assert max(map(len, text.splitlines())) <= 80
    assert 3 <= len(result.page()[1].rows) <= 10


def test_the_catalog_fits_80_columns():
    assert max(map(len, repr(dryfit.catalog()).splitlines())) <= 80


def test_the_first_screen_leads_with_the_verdict_and_marks_what_was_measured():
    result = dryfit.plan(STARVED, on="aws:g5.2xlarge")
    text = " ".join(repr(result).split())
    assert text.startswith("Run it on one A10G, aws:g5.2xlarge, with more loader workers: about")
    assert "* aws:g5.2xlarge+ A10G" in text
    for words in (
        "figures are predicted",
        "Input per sample, measured: 0.29 ms of CPU",
        "set num_workers=",
        "Deadline:",
    ):
        assert words in text


def test_the_first_screen_says_how_far_to_trust_the_pick():
    here, rented = (" ".join(repr(dryfit.plan(mlp_job(width=64), on=on)).split()) for on in ("local", "mi355x"))
    assert "in nine of ten real runs. Basis: data-sheet" in rented
    assert "docs/accuracy.md" in rented
    assert ("dryfit machine --calibrate" in here, "--calibrate" in rented) == (True, False)


def test_input_costs_too_small_to_measure_are_left_out():
    text = repr(dryfit.plan(mlp_job(loader=loader(cpu_seconds=1e-6, read_bytes=0.16)), on="l4"))
    assert "Input per sample, measured: 4.0 KiB to the device." in text


def test_notes_on_many_machines_stay_few_and_distinct():
    result = dryfit.plan(STARVED, on=["h100", "h100", "l4", "a10", "t4", "l40s", "a40", "a100"])
    (notes,) = (block.bullets for block in result.page() if getattr(block, "text", "") == "Notes:")
    told = [note for note in notes if not note.startswith("and ")]
    assert len(told) == len(set(told)) <= 7
    assert as_text(result.page(everything=True)).count("Assumed for") == 7


def test_the_legend_says_which_row_pays_for_idle_gpus():
    assert "On 8xH100, the job would use one" in dryfit.plan(mlp_job(), on=["l4", "8xh100"]).page()[1].caption


def test_few_guesses_are_shown_unless_all_are_asked_for():
    result = dryfit.plan(mlp_job(capture={"guesses": tuple(f"a.py:{n} guess" for n in range(9))}), on="l4")
    assert repr(result).count("a.py:") == 3
    assert "and 6 more" in repr(result)
    assert as_text(result.page(everything=True)).count("a.py:") == 9


def test_users_text_stays_text_in_a_terminal_and_a_notebook():
    result = dryfit.plan(mlp_job(capture={"blocked": ("<b>[red]\x1b[2J",)}), on="l4")
    shown, _ = DisplayFormatter().format(result)
    assert "<b>[red]\\x1b[2J" in shown["text/plain"]
    assert "&lt;b&gt;[red]\\x1b[2J" in shown["text/html"]
    assert "<table>" in shown["text/html"]
