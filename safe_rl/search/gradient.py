"""The default search: a ladder of growing steps along the natural gradient."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete
from scipy import sparse

from safe_rl import _parallel
from safe_rl._cells import Rows
from safe_rl.data import scoring
from safe_rl.data.episodes import Episodes
from safe_rl.estimators.trace import Trace, capped, ratios
from safe_rl.policies import Policy, network
from safe_rl.policies.parametric import Parametric
from safe_rl.search import critic, ladder, tables, tradeoff
from safe_rl.search import rows as raw_rows
from safe_rl.search.fisher import Fisher, ScoreMatrix, pieces
from safe_rl.search.local import LocalSearch
from safe_rl.search.one_step import ranking
from safe_rl.search.proposal import Proposal
from safe_rl.search.upcoming import UpcomingTest

# A step of size 1 gives episodes' log-weights a standard deviation of about 1. The sizes run from
# 1/8 to 16, each √2 times the last. A finer ladder would lose less at its top, and cost more time.
_SIZES = [0.125 * 2 ** (rung / 2) for rung in range(15)]
# Where episodes have several steps, the sizes past 4 would leave no weight on any of them.
_SIZES_FOR_LONG_EPISODES = _SIZES[:11]
# An agent's next search needs this policy's episodes to show every action, and on raw rows a longer
# step all but rules some out. With sizes up to √2 an agent got 95% of the possible gain on the
# offers example, and with all sizes 60 to 85%.
_SIZES_FOR_AN_AGENT_ON_ROWS = _SIZES[:8]
# A tuned choice: with more folds, each fold's direction is nearer to the one that is proposed, but
# each fold costs another natural gradient.
_FOLDS = 4
# A gradient's effect on an outcome is measured on held-out episodes, but for this share, which is
# measured on the episodes that fitted it. A tuned choice: the first is noisy, the second flatters.
_IN_SAMPLE_SHARE = 0.2


class GradientSearch(LocalSearch):
    """`search="gradient"` fits a direction on all the training episodes, and steps along it.

    Each step is forecast by cross-fitting. A forecast on the episodes that fitted the direction
    would flatter it, and waste tests.
    """

    # A tuned choice: more gives a better direction, and leaves fewer episodes to certify a step.
    train_fraction = 0.35
    proposes_only_gains = True

    def __init__(self, *, is_repeated: bool = False) -> None:
        self._is_repeated = is_repeated

    def resumed(self, memory: dict[str, Any] | None, remaining: float) -> "GradientSearch":
        return GradientSearch(is_repeated=True)

    def propose(
        self, policy: Policy, train: Episodes, upcoming: UpcomingTest, seed: int, n_jobs: int | None
    ) -> Proposal:
        has_forests = policy.observation_space == Rows() and not raw_rows.is_table(policy)
        if has_forests and self._ranks(train, upcoming):
            with _parallel.one_thread():
                return ranking.propose_by_forests(policy, train, upcoming)
        return super().propose(policy, train, upcoming, seed, n_jobs)

    def _ranks(self, train: Episodes, upcoming: UpcomingTest) -> bool:
        """Return whether to put a price on each limit, which is exact for one choice a row.

        Steps along the gradients are aimed to first order, and stop short of a distant limit. An
        agent takes them all the same, since it goes on, and needs its policy to keep exploring.
        """
        return bool(upcoming.on_limits) and train.spec.horizon == 1 and not self._is_repeated

    def search_from(
        self,
        start: Parametric,
        train: Episodes,
        upcoming: UpcomingTest,
        rng: np.random.Generator,
        n_jobs: int | None,
    ) -> Proposal:
        if self._ranks(train, upcoming) and _has_small_table(start, train):
            return _ranked(start, train, upcoming, rng)
        # The best guide to a test are the episodes that the same policies logged.
        like_test = np.isin(train.behaviors, upcoming.behaviors)
        if like_test.sum() < 2:
            like_test[:] = True
        sizes = _SIZES_FOR_LONG_EPISODES if train.lengths.mean() >= 2 else _SIZES
        if self._is_repeated and start.observation_space == Rows():
            sizes = _SIZES_FOR_AN_AGENT_ON_ROWS
        gradients = _Gradients(start, train, like_test, upcoming, rng)
        trace_at = _cross_fitted_traces(start, train, like_test, gradients, sizes)

        def policy_at(size: float) -> Parametric:
            return start.moved(gradients.amounts(size) @ gradients.whole)

        estimate = None
        if gradients.td_errors is not None:
            estimate = _first_order_estimate(trace_at(0), gradients.td_errors, upcoming)
        return ladder.lay(
            sizes,
            upcoming,
            trace_at=trace_at,
            policy_at=policy_at,
            only_gains=True,
            estimate=estimate,
        )


def _has_small_table(policy: Parametric, train: Episodes) -> bool:
    """Return whether the policy's probability of every action, in every row, fits one array."""
    space = policy.action_space
    return isinstance(space, Discrete) and space.start == 0 and len(pieces(policy, train)) == 1


def _ranked(
    start: Parametric, train: Episodes, upcoming: UpcomingTest, rng: np.random.Generator
) -> Proposal:
    """Return long steps along priced sums of the checks' natural gradients."""
    near = start.neighbourhood(scoring.view(start, train))

    def fit(is_fitted: np.ndarray, scores: np.ndarray) -> ranking.Family:
        every_row = np.ones(is_fitted.sum(), dtype=bool)
        directions = _Gradients(start, train[is_fitted], every_row, upcoming, rng).whole
        return ranking.Family(
            probs=lambda weights: np.exp(np.asarray(near.at(weights @ directions).table())),
            policy=lambda weights: start.moved(weights @ directions),
        )

    return ranking.propose(fit, train, near.at().size, upcoming)


def _first_order_estimate(
    unmoved: Trace, td_errors: np.ndarray, upcoming: UpcomingTest
) -> Callable[[Trace], float]:
    """Return a function that estimates a step's value from each action's own ratio.

    In a large table, a small gain would be lost in the noise of whole episodes' weights.
    """
    unmoved_value = upcoming.on_return.estimate(unmoved)

    def estimate(scored: Trace) -> float:
        changes = capped(scored.log_ratios) - capped(unmoved.log_ratios)
        return unmoved_value + float(changes @ td_errors) / len(scored.data)

    return estimate


class _Gradients:
    """`_Gradients` holds the natural gradient of the return, and of each constraint's outcome.

    Each is scaled to a step of size 1, as measured on the episodes that `like_test` flags.

    Attributes:
        whole: The gradients from all the episodes, with a row for each check.
        by_fold: For each fold, the gradients from the episodes outside that fold.
        folds: The fold of each episode.
        td_errors: For a large table, the normalised temporal differences of the flagged episodes'
            steps. For any other policy it is None.
    """

    def __init__(
        self,
        policy: Parametric,
        train: Episodes,
        like_test: np.ndarray,
        upcoming: UpcomingTest,
        rng: np.random.Generator,
    ) -> None:
        inputs, weights, fisher = _linearised(policy, train)
        is_like_test = np.repeat(like_test, train.lengths)
        logs = tradeoff.logs_by_check(upcoming, train)

        self.td_errors: np.ndarray | None = None
        states = tables.states_of(policy, inputs, train)
        uphill: Callable[[np.ndarray, np.ndarray], np.ndarray]
        if states is None:
            advantages = np.array([critic.advantages(inputs, log, weights, rng) for log in logs])
            uphill = fisher.natural_gradient
        else:
            advantages = np.array([tables.errors(states, log, weights) for log in logs])
            n_actions = policy.layers[0].shape[1]
            pairs = states * n_actions + train.actions.astype(int)
            uphill = functools.partial(tables.tilt, pairs, policy.n_parameters)
            unit = 1 if upcoming.on_limits else train.spec.span  # with limits, logs are normalised
            self.td_errors = advantages[0][is_like_test] / unit

        test_weights = weights * is_like_test / like_test.sum()

        def fitted(step_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Return the scaled gradients, and what each does to every step's log-probability."""
            directions = np.array([uphill(each, step_weights) for each in advantages])
            changes = np.array([fisher.times(direction) for direction in directions])
            lengths = np.sqrt(changes**2 @ test_weights)[:, None]
            lengths[lengths == 0] = 1
            return directions / lengths, changes / lengths

        self.folds = rng.permutation(len(train)) % _FOLDS
        self.by_fold = []
        held_out_changes = np.zeros(advantages.shape)
        for fold in range(_FOLDS):
            is_held_out = np.repeat(self.folds == fold, train.lengths)
            directions, changes = fitted(weights * ~is_held_out)
            self.by_fold.append(directions)
            held_out_changes[:, is_held_out] = changes[:, is_held_out]
        self.whole, changes = fitted(weights)

        # The inputs of `tradeoff.weigh`.
        trusted_changes = held_out_changes + _IN_SAMPLE_SHARE * (changes - held_out_changes)
        self._effects = advantages * weights @ trusted_changes.T / len(train)
        self._covariances = changes * test_weights @ changes.T
        self._needs = np.array([check.needed_change for check in upcoming.checks])
        self._amounts_by_size = {0.0: np.zeros(len(logs))}

    def amounts(self, size: float) -> np.ndarray:
        """Return how much of each gradient makes a step of the given size."""
        if len(self.whole) == 1:
            return np.array([size])
        if size not in self._amounts_by_size:
            amounts = tradeoff.weigh(self._effects, self._covariances, self._needs, size)
            self._amounts_by_size[size] = amounts
        return self._amounts_by_size[size]


def _linearised(policy: Parametric, train: Episodes) -> tuple[Any, np.ndarray, Fisher]:
    """Return the policy's inputs, its capped importance ratios and its scores, at every step."""
    inputs = []
    log_probs = []
    slopes = []
    for rows in pieces(policy, train):
        near = policy.neighbourhood(scoring.view(policy, train, rows))
        here = near.at()
        inputs.append(near.inputs)
        log_probs.append(here.log_prob(train.actions[rows]))
        slopes.append(ScoreMatrix(near, here.score(train.actions[rows])))
    weights = critic.capped_ratios(np.concatenate(log_probs) - train.log_probs)
    return _stacked(inputs), weights, Fisher(slopes)


def _stacked(inputs: list[Any]) -> Any:
    """Join the inputs of a log's pieces into one matrix, for the critic."""
    if len(inputs) == 1:
        return inputs[0]
    if sparse.issparse(inputs[0]):
        return sparse.vstack(inputs, format="csr")
    if all(isinstance(piece, np.ndarray) for piece in inputs):
        return np.concatenate(inputs)
    # Linear operators cannot be joined, so the critic goes by the time alone.
    return np.ones((sum(piece.shape[0] for piece in inputs), 1))


def _cross_fitted_traces(
    policy: Parametric,
    train: Episodes,
    like_test: np.ndarray,
    gradients: _Gradients,
    sizes: list[float],
) -> Callable[[float], Trace]:
    """Return the function from a step's size to its trace, on the episodes that are like the test.

    Each episode is scored under the direction that was fitted without it.
    """
    data = train if like_test.all() else train[like_test]
    folds = np.repeat(gradients.folds[like_test], data.lengths)
    slices = pieces(policy, data)
    if len(slices) == 1:
        line = _Line(policy, data, slice(None), gradients, folds)
        return line.trace_at

    # With many actions, each piece is scored at all sizes at once, so that its table can then go.
    sizes = [0.0, *sizes]
    log_ratios: dict[float, list[np.ndarray]] = {size: [] for size in sizes}
    log_max_ratios: dict[float, list[np.ndarray]] = {size: [] for size in sizes}
    for rows in slices:
        line = _Line(policy, data, rows, gradients, folds)
        for size in sizes:
            taken, largest = line.ratios_at(size)[:2]
            log_ratios[size].append(taken)
            if largest is not None:
                log_max_ratios[size].append(largest)
        del line
    traces = {}
    for size in sizes:
        largest = np.concatenate(log_max_ratios[size]) if log_max_ratios[size] else None
        traces[size] = Trace(data, np.concatenate(log_ratios[size]), largest)
    return traces.__getitem__


class _Line:
    """A `_Line` scores some rows of a log under steps of any size, to first order in the network.

    Args:
        folds: The fold of each of the log's rows, which picks the direction that the row moves in.
    """

    def __init__(
        self,
        policy: Parametric,
        data: Episodes,
        rows: slice,
        gradients: _Gradients,
        folds: np.ndarray,
    ) -> None:
        self._data = data
        self._rows = rows
        self._gradients = gradients
        near = policy.neighbourhood(scoring.view(policy, data, rows))
        self._unmoved = near.at()

        # For each gradient, what a unit of it does to the network's outputs at each row.
        shape = (len(folds[rows]), self._unmoved.size)
        self._changes = [np.zeros(shape, order="F") for _ in gradients.whole]
        change_along = network.pushforward(near.layers, near.inputs)
        for fold, directions in enumerate(gradients.by_fold):
            is_in_fold = (folds[rows] == fold)[:, None]
            for change, direction in zip(self._changes, directions, strict=True):
                np.copyto(change, change_along(direction), where=is_in_fold)

    def ratios_at(self, size: float) -> tuple[Any, ...]:
        """Return what `ratios` gives for the rows, after a step of the given size."""
        pairs = zip(self._gradients.amounts(size), self._changes, strict=True)
        shift = functools.reduce(np.add, (amount * change for amount, change in pairs))
        return ratios(self._unmoved.shifted(shift), self._data, self._rows)

    def trace_at(self, size: float) -> Trace:
        """Return the trace after a step of the given size. The rows must be the whole log."""
        return Trace(self._data, *self.ratios_at(size))
