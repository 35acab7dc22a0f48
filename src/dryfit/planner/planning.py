"""From a Workload and a request to a Plan."""

from collections.abc import Iterable, Iterator, Sequence

from dryfit.hardware.resolve import resolve
from dryfit.planner import coverage, fit, length
from dryfit.planner.exploration import Exploration
from dryfit.planner.request import Request
from dryfit.planner.shortlist import by_merit, shortlist
from dryfit.predict.estimate import estimate, input_cost, unmodelled_ops
from dryfit.records.plan import Job, Limits, Option, Plan, Unit, Verdict
from dryfit.records.workload import Workload
from dryfit.units import DAY

_DEADLINE_SHARE_OF_H100 = 1 / 6
_DEADLINE_DAYS = (1, 60)
_COVER_THEM = "To see one, plan the script with --on."


def make_plan(workload: Workload, request: Request, notes: Sequence[str] = ()) -> Plan:
    unit = length.ranking_unit(workload, request)
    limits = _limits(workload, request, unit)
    found = Exploration(workload, request, unit, limits).findings()
    every, decision = found.options, found.decision
    options = _in_order(every, named=request.named)
    contending = [each for each in found.contending if request.named or each.fits is not None]
    pick, captures = decision.pick, workload.captures
    return Plan(
        verdict=Verdict(pick.tier, pick.id, decision.reasons) if pick else None,
        options=tuple(options),
        guesses=_merged(capture.guesses for capture in captures),
        headline=decision.headline,
        why_no_verdict=() if pick else decision.reasons,
        shortlist=shortlist(contending, decision, named=request.named, offer=found.offer),
        named_machines=request.named,
        job=_job(workload, request, unit, pick, found.batch_size),
        limits=limits,
        blocked=_merged(capture.blocked for capture in captures),
        unmodelled_ops=_merged(map(unmodelled_ops, captures)),
        notes=(*_notes(every, workload, request, unit), *found.failures, *notes),
        advice=found.advice,
        offer=found.offer.id if found.offer else None,
    )


def _in_order(options: Sequence[Option], *, named: bool) -> list[Option]:
    """Edits to the model come last, so that the named machines' places do not depend on which edits apply."""
    if named:
        return sorted(options, key=lambda each: any(change.kind != "loader-workers" for change in each.changes))
    return sorted((each for each in options if each.fits is not None), key=by_merit)


def _job(workload: Workload, request: Request, unit: Unit, pick: Option | None, batch_size: int | None) -> Job:
    """As the pick would run it, since a script may choose its batch size by the GPU."""
    on_pick = (coverage.capture_for(workload, each) for each in request.machines if pick and each.id == pick.machine)
    capture = next(on_pick, None) or workload.captures[0]
    phase = capture.phases[0]
    return Job(
        command=workload.origin.command,
        trains=phase.trains,
        parameters=phase.parameters,
        trainable_parameters=phase.trainable_parameters,
        unit=unit,
        steps=length.job_steps(phase.length, request) if unit == "job" else None,
        steps_per_epoch=length.steps_per_epoch(phase.length),
        length_source=next(iter(request.length_flags), phase.length.source),
        trials=request.trials,
        batch_size=batch_size,
        longest_batch=phase.longest_batch,
        input=input_cost(capture),
        measured_on=workload.origin.cpu_name,
    )


def _limits(workload: Workload, request: Request, unit: Unit) -> Limits:
    default_seconds = _default_deadline_seconds(workload, request) if unit == "job" else None
    return Limits(
        budget_usd=request.budget_usd,
        deadline_seconds=request.deadline_seconds or default_seconds,
        deadline_is_default=request.deadline_seconds is None,
        gpu_margin=fit.GPU_MARGIN,
        ram_margin=fit.RAM_MARGIN,
    )


def _default_deadline_seconds(workload: Workload, request: Request) -> float:
    """It only sets a scale, so any capture will do and the job need not fit."""
    (h100,) = resolve("h100")
    capture = coverage.capture_for(workload, h100) or workload.captures[0]
    h100_seconds = length.unit_seconds(estimate(workload, capture, h100), capture.phases[0].length, request, "job")
    least_days, most_days = _DEADLINE_DAYS
    return min(max(_DEADLINE_SHARE_OF_H100 * h100_seconds, least_days * DAY), most_days * DAY)


def _notes(options: Sequence[Option], workload: Workload, request: Request, unit: Unit) -> Iterator[str]:
    for machine in request.machines:
        if machine.unusable_gpu:
            yield f"Only the CPU of {machine.id} is planned for: {machine.unusable_gpu}."
    uncovered = dict.fromkeys(each.hardware.gpu or "" for each in options if each.fits is None)
    if uncovered and not request.named:
        yield f"Left out {', '.join(uncovered)}: {coverage.why_uncovered(workload)}. {_COVER_THEM}"
    yield from coverage.unequal_work(workload, request.machines)
    if unit != "job":
        given = {
            "--budget": request.budget_usd,
            "--deadline": request.deadline_seconds,
            "--trials": request.trials > 1,
        }
        if ignored := [flag for flag, value in given.items() if value]:
            yield f"{' and '.join(ignored)} cannot apply until the job's length is known."
    elif request.budget_usd:
        unpriced = dict.fromkeys(o.machine for o in options if o.fits and o.usd is None and not o.hardware.is_local)
        if unpriced:
            yield f"--budget cannot apply to {', '.join(unpriced)}: no price is known."


def _merged(lists: Iterable[Iterable[str]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(item for items in lists for item in items))
