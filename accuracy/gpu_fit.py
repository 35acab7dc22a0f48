"""Fit the GPU model's constants: the most probable values, given their priors and the fitting side of the tables."""

import tomllib
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
import numpy as np
from finetune_cases import finetune_step_cases
from kernel_cases import KernelCase, kernel_cases
from layer_cases import layer_cases
from observations import Observation, Observations, of_kernel, of_steps
from priors import Priors, Tree, about
from scipy.optimize import least_squares
from step_cases import step_cases

from dryfit.predict.gpu.model import GpuModel, KernelDoubts
from dryfit.predict.table import Floats

# For each group on one GPU: the typical error of a good model, and the most independent cases that it is worth.
_TRUST = {
    "neusight_e2e": (0.025, 10),
    "fms_finetune_a100": (0.025, 2),
    "kernels_liger_baselines": (0.05, 15),
    "timm_train": (0.07, 250),
    "timm_infer_gpu": (0.07, 200),
    "lambda_resnet50": (0.05, 4),
    "nvidia_convnets": (0.05, 4),
    "torchvision_small_batch": (0.15, 3),
}
_TRUST_OF_KERNELS = (0.07, 10)
_MOST_KERNELS_OF_A_GROUP = 300
# Errors well under this count as their square, and larger ones as their size, so that no odd row can pull far.
_SMALL_ERROR = 0.02
# These steps say more about the host than about the kernels.
_HOST_LIMITED = "torchvision_small_batch"
_COVERAGE = 0.9
_CARD_SPREAD = 1.04
_LAUNCH_PRIOR = about(2e-5, 1.5)


def fit(folder: Path) -> GpuModel:
    return fit_to(observe(folder))


def observe(folder: Path) -> Observations:
    groups: dict[tuple[str, str], list[KernelCase]] = {}
    for case in kernel_cases(folder):
        groups.setdefault((case.kind, case.gpu.id), []).append(case)
    thinned = [case for group in groups.values() for case in group[:: len(group) // _MOST_KERNELS_OF_A_GROUP + 1]]
    steps = [*step_cases(folder, "fitting"), *finetune_step_cases(folder, "fitting"), *layer_cases(folder)]
    return Observations([*map(of_kernel, thinned), *of_steps(steps)])


def fit_to(observations: Observations, rounds: int = 2) -> GpuModel:
    """Kernels are fitted with the GPU's idle time held still, and then the driver with the kernels held still."""
    problem = Problem(observations)
    for _ in range(rounds):
        problem.fit_kernels()
        problem.fit_driver()
    problem.fit_doubts()
    return _model(problem.priors.values(problem.deviations.tolist(), digits=3))


class Problem:
    def __init__(self, observations: Observations) -> None:
        self._observations, each = observations, observations.each
        self.priors = Priors(_prior_tree(each))
        self.deviations = np.zeros(len(self.priors.free))
        self._sections = np.array([path[0] for path in self.priors.free])
        self._weights = _weights(each)
        self._steps = np.flatnonzero([one.phase is not None for one in each])
        self._host_limited = np.array([one.group == _HOST_LIMITED for one in each])
        launched = [one.gpu.id if _includes_launch(one) else "" for one in each]
        self._launched_on = {gpu: np.equal(launched, gpu) for gpu in set(launched) - {""}}

    def fit_kernels(self) -> None:
        idle, weights = self._idle_seconds(), self._weights * ~self._host_limited
        self._optimise(
            ~np.isin(self._sections, ("driver", "doubts")), lambda tree: _penalties(self.ratios(tree, idle), weights)
        )

    def fit_driver(self) -> None:
        waiting = np.flatnonzero(self._host_limited)

        def penalties(tree: Tree) -> Floats:
            ratios = self._step_seconds(_model(tree), waiting) / self._observations.seconds[waiting]
            return _penalties(ratios, self._weights[waiting])

        self._optimise(self._sections == "driver", penalties)

    def fit_doubts(self) -> None:
        """A regression of the ninetieth percentile of the steps' errors on what each step is made of."""
        tree, idle = self.priors.values(self.deviations.tolist()), self._idle_seconds()
        errors = np.abs(np.log(self.ratios(tree, idle)))[self._steps]
        parts = np.column_stack([self._observations.seconds_by_kind(_model(tree)), idle])[self._steps]
        shares = parts / parts.sum(axis=1, keepdims=True)

        def penalties(tree: Tree) -> Floats:
            doubts = shares @ [*(tree["doubts"][kind] for kind in KernelDoubts.__struct_fields__), tree["host_doubt"]]
            excess = errors - doubts
            weights = (self._weights * ~self._host_limited)[self._steps] * np.where(
                excess > 0, _COVERAGE, 1 - _COVERAGE
            )
            return _penalties(np.exp(excess), weights / (1 - _COVERAGE), small_error=0.003)

        self._optimise(self._sections == "doubts", penalties)

    def ratios(self, tree: Tree, idle_seconds: Floats) -> Floats:
        """Predicted over measured."""
        launches = sum(mask * tree["timed_launches"][gpu] for gpu, mask in self._launched_on.items())
        seconds = self._observations.busy_seconds(_model(tree)) + idle_seconds + launches
        ratios: Floats = seconds / self._observations.seconds
        return ratios

    def _idle_seconds(self) -> Floats:
        model = _model(self.priors.values(self.deviations.tolist()))
        idle = np.zeros_like(self._observations.seconds)
        idle[self._steps] = self._step_seconds(model, self._steps) - self._observations.busy_seconds(model)[self._steps]
        return idle

    def _step_seconds(self, model: GpuModel, indices: Sequence[int] | np.ndarray) -> Floats:
        return np.array([self._observations.each[index].step_seconds(model) for index in indices])

    def _optimise(self, free: np.ndarray, penalties: Callable[[Tree], Floats]) -> None:
        def residuals(deviations: Floats) -> Floats:
            self.deviations[free] = deviations
            return np.concatenate([penalties(self.priors.values(self.deviations.tolist())), deviations])

        def slopes(deviations: Floats) -> Floats:
            # A step this wide sees past the corners where a kernel changes its tile.
            here, step = residuals(deviations), 0.02
            return np.array([residuals(deviations + step * axis) - here for axis in np.eye(len(deviations))]).T / step

        self.deviations[free] = least_squares(residuals, self.deviations[free], slopes, ftol=1e-3, max_nfev=30).x


def _prior_tree(observations: Sequence[Observation]) -> Tree:
    tree = tomllib.loads(Path(__file__).with_name("gpu_priors.toml").read_text(encoding="utf-8"))
    cards = sorted({one.gpu.id for one in observations})
    tree["devices"] = {card: dict.fromkeys(("fp32", "tensor", "memory")) for card in cards}
    for rates in tree["devices"].values():
        rates.update({name: about(1.0, _CARD_SPREAD) for name in rates})
    # What a timing of one kernel adds for launching it belongs to the table, and is not shipped.
    launched = sorted({one.gpu.id for one in observations if _includes_launch(one)})
    return tree | {"timed_launches": {card: dict(_LAUNCH_PRIOR) for card in launched}}


def _includes_launch(observation: Observation) -> bool:
    return isinstance(observation.source, KernelCase) and observation.source.includes_launch


def _model(tree: Tree) -> GpuModel:
    return msgspec.convert({name: part for name, part in tree.items() if name != "timed_launches"}, GpuModel)


def _weights(observations: Sequence[Observation]) -> Floats:
    sizes = Counter((one.group, one.gpu.id) for one in observations)
    trust = [(*_TRUST.get(one.group, _TRUST_OF_KERNELS), sizes[one.group, one.gpu.id]) for one in observations]
    return np.array([min(worth / size, 1) / typical_error for typical_error, worth, size in trust])


def _penalties(ratios: Floats, weights: Floats, small_error: float = _SMALL_ERROR) -> Floats:
    """Half the square of each is its error's negative log-likelihood, under a Laplace distribution."""
    errors = np.log(ratios)
    penalties: Floats = np.sign(errors) * np.sqrt(2 * weights * (np.hypot(errors, small_error) - small_error))
    return penalties
