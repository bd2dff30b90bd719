"""The rules of a run: who plays each episode, when the learner is tested, and what a pass does.

The referee never touches the env. It hands out episodes with `begin`, and is told how they ended.
"""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Protocol

import numpy as np

from safe_rl.agents.learning.budgeted import pilot, refills, steering, weights
from safe_rl.agents.learning.budgeted.accounts import Charges, Result, Score, accounts_of
from safe_rl.agents.learning.budgeted.budget import Conditions, check_pays_for
from safe_rl.agents.learning.budgeted.ledger import (
    CERTIFIED,
    LEARNER,
    TRIAL,
    Episode,
    worst_outcomes,
)
from safe_rl.agents.learning.budgeted.planning import Clock
from safe_rl.agents.learning.budgeted.scouting import Scout
from safe_rl.agents.learning.budgeted.state import Certified, LearnerState
from safe_rl.agents.learning.budgeted.trial import LearnerTrial
from safe_rl.agents.learning.iteration import Iteration
from safe_rl.data.returns import ReturnSpec
from safe_rl.gate import Decision, SafetyGate
from safe_rl.gate.floors import Floor
from safe_rl.policies import Policy

# So many certified episodes in a row with no debt to pay mean that no learner will ever fit in.
_STARVED = 100
# The state is stored again whenever a budget has grown by this factor. So after a kill, the debt
# that went unrecorded is at most this many times the stored budget.
UNRECORDED_GROWTH = 1.05


class Hooks(Protocol):
    """What the referee tells whoever steps the env."""

    def before_trial(self) -> None:
        """Raise an error if the env's episodes have shown that they are not independent."""

    def after_restart(self) -> None:
        """Note that the learner has been given other weights."""


class Referee:
    """Keeps the promise of the loss budget, and promotes only what the gate has passed."""

    def __init__(
        self,
        state: LearnerState,
        gate: SafetyGate,
        record: Callable[[Iteration | None], None],
    ) -> None:
        """Take over a run. `record` must store the state, before a change to it has any effect."""
        self.state = state
        self.gate = gate
        self.accounts = accounts_of(gate.options.constraints, state.conditions.spec)
        self.terms = state.conditions.terms(self.accounts)
        self.charges = Charges(state.multipliers)
        self._store = record
        self._trial: LearnerTrial | None = None
        self._recorded_terms = self.terms
        self._scout = Scout()
        self._streak: list[np.ndarray] = []  # the certified policy's, since any other's
        self._start = 0
        self._end = 0
        self._steps_per_update = 1
        self._is_dealing = False

    @property
    def certified(self) -> Certified:
        """The policy that plays whenever no other can be paid for."""
        return self.state.lineage[-1]

    @property
    def steps_left(self) -> int:
        """The steps that this call of `learn` has left, which is negative once it has run over."""
        return self._end - self.state.steps

    def open(self, steps: int, learner: weights.Learner, hooks: Hooks) -> None:
        """Begin a call of `learn` that has so many steps."""
        self._learner = learner
        self._n_envs = learner.model.n_envs
        self._steps_per_update = learner.steps_per_update
        self._start = self.state.steps
        self._end = self.state.steps + steps
        self._hooks = hooks
        self._is_dealing = True
        self._streak = []

    def stop_dealing(self) -> None:
        """Give every further episode of this call to the certified policy."""
        self._is_dealing = False

    def close(self) -> None:
        """End a call of `learn`. The episodes that only filled the envs at its end are left out."""
        ledger = self.state.ledger
        ledger.drop_running()
        while (settled := ledger.settle_next()) is not None:
            self._after(settled)

    def close_after_error(self, so_far: Mapping[Episode, Result]) -> None:
        """End a call that failed. Its running episodes count as the worst, or as what they lost.

        Args:
            so_far: What each running episode had earned.
        """
        ledger = self.state.ledger
        self._is_dealing = False
        for episode, result in so_far.items():
            if episode.steps:
                worst = worst_outcomes(episode.terms, self.terms.worst)
                episode.outcomes = np.minimum(worst, result.outcomes)
        for result in so_far.values():
            self.set_conditions(self.state.conditions.seeing(result.span))
        ledger.drop_running()
        while ledger.settle_next() is not None:
            pass
        if self._trial is not None:
            self._decide(self._trial, self._trial.cancel())

    def begin(self) -> tuple[Episode, Score]:
        """Choose who plays the next episode, and enter it in the ledger."""
        actor, policy = self._next_player()
        episode = Episode(actor=actor, policy=policy, terms=self.terms)
        self.state.ledger.unsettled.append(episode)
        return episode, Score(self.state.conditions.spec, self.accounts)

    def _next_player(self) -> tuple[str, Policy | None]:
        state = self.state
        is_allowed = self._is_dealing
        if state.conditions.floor is None:
            is_allowed = is_allowed and pilot.learner_goes_first(state, self.gate.options)
        if not is_allowed:
            return CERTIFIED, self.certified.policy
        if not state.ledger.can_afford(self.terms):
            check_pays_for(self.terms, self.accounts)
            if len(self._streak) >= _STARVED and not state.ledger.debt.any():
                check_pays_for(self.terms, self.accounts, episodes=self._n_envs)
            return CERTIFIED, self.certified.policy
        if self._trial is not None and self._trial.wants_episodes:
            self._trial.begun += 1
            return TRIAL, self._trial.candidate.policy
        self._restart_if_collapsed()
        return LEARNER, None

    def _restart_if_collapsed(self) -> None:
        restarts = self.state.restarts
        has_something_to_regain = self.certified.has_passed or not self.state.starts_untrained
        if not has_something_to_regain or restarts.refills < restarts.patience:
            return
        if restarts.is_due(self._scout.outcomes, self.terms):
            weights.restore(self._learner.model, self.certified.weights)
            self._hooks.after_restart()
            restarts.note_restart()
            self._scout.forget()

    def count(self, steps: int) -> None:
        """Count steps that have been taken in the env."""
        self.state.steps += steps

    def finish(self, episode: Episode, result: Result) -> None:
        """Enter what an episode earned, and act on every episode that this settles."""
        episode.outcomes = result.outcomes
        episode.finished = True
        self.set_conditions(self.state.conditions.seeing(result.span))
        self.state.conditions.check_return(result.outcomes[0])
        if self._trial is not None:
            self._trial.see_return(result.outcomes[0])
        while (settled := self.state.ledger.settle_next()) is not None:
            self._after(settled)
        if self._has_outgrown_its_record():
            self._record(None)

    def _has_outgrown_its_record(self) -> bool:
        """Return whether a kill now would forget a loss, or more debt than loading assumes."""
        terms = self.terms
        recorded = self._recorded_terms
        has_new_budget = np.isinf(recorded.budgets) != np.isinf(terms.budgets)
        has_larger_budget = terms.budgets > UNRECORDED_GROWTH * recorded.budgets
        return bool((has_new_budget | has_larger_budget | (terms.worst < recorded.worst)).any())

    def _record(self, decision: Iteration | None) -> None:
        self._recorded_terms = self.terms
        self._store(decision)

    def set_conditions(self, conditions: Conditions) -> None:
        """Put new conditions in force, for the episodes that begin from now on."""
        self.state.conditions = conditions
        self.terms = conditions.terms(self.accounts)

    def _after(self, episode: Episode) -> None:
        """Act on the next episode in start order."""
        assert episode.outcomes is not None
        if episode.actor != CERTIFIED:
            self._streak = []
        if episode.actor == TRIAL:
            self._after_trial(episode, episode.outcomes)
        elif episode.policy is None:
            self._after_learner(episode, episode.outcomes)
        elif episode.actor == CERTIFIED and self.state.conditions.floor is None:
            self._after_pilot()
        elif episode.actor == CERTIFIED and episode.policy is self.certified.policy:
            self._after_refill(episode.outcomes)

    def _after_pilot(self) -> None:
        state = self.state
        if not pilot.conclude(state, self.gate.options, self.terms, self._specs):
            return
        self.set_conditions(state.conditions)
        state.ledger.backdate(self.terms)
        self._warn_of(state.conditions.suspended)
        check_pays_for(self.terms, self.accounts)

    def _after_learner(self, episode: Episode, outcomes: np.ndarray) -> None:
        state = self.state
        self._scout.add(outcomes, episode.steps)
        if self.accounts:
            self._steer(outcomes)
        if not state.ledger.debt.any():
            state.restarts.refills = 0
        if self._is_dealing and self._trial is None and state.conditions.floor is not None:
            self._consider_a_trial()

    def _steer(self, outcomes: np.ndarray) -> None:
        """Change the charges after an episode of the learner that had these outcomes."""
        state = self.state
        scout = self._scout
        horizon = state.conditions.spec.horizon
        pace = steering.multiplier_pace(scout.mean_steps, self._steps_per_update, horizon)
        state.multipliers = [
            steering.multiplier_after(
                account, multiplier, outcome, pace=pace, return_span=state.conditions.span
            )
            for account, multiplier, outcome in zip(
                self.accounts, state.multipliers, outcomes[1:], strict=True
            )
        ]
        refund = steering.refund_a_step(
            self.accounts, state.multipliers, scout.outcomes, scout.lengths
        )
        self.charges = Charges(state.multipliers, refund)

    @property
    def _specs(self) -> list[ReturnSpec]:
        return [self.state.conditions.spec, *(account.outcome.spec for account in self.accounts)]

    def _consider_a_trial(self) -> None:
        state = self.state
        conditions = state.conditions
        clock = Clock(
            start=self._start, now=state.steps, end=self._end, in_tests=state.steps_in_tests
        )
        plan = self._scout.plan(
            state,
            self.gate,
            clock,
            floors=self.terms.floors,
            specs=self._specs,
            n_envs=self._n_envs,
        )
        if plan is None:
            return
        self._hooks.before_trial()
        candidate = weights.freeze(self._learner)
        level = self._scout.level
        self._scout.forget()
        if candidate.policy.fingerprint == self.certified.policy.fingerprint:
            return
        self._trial = LearnerTrial(
            self.gate,
            candidate,
            plan,
            spec=conditions.spec,
            learner_level=level,
            level_to_match=-np.inf if conditions.suspended else self.certified.level,
        )
        self._record(None)

    def _after_trial(self, episode: Episode, outcomes: np.ndarray) -> None:
        self.state.steps_in_tests += episode.steps
        trial = self._trial
        if trial is None or episode.policy is not trial.candidate.policy:
            return  # it was still running when its test ended
        if (decision := trial.add(outcomes, episode.turn)) is not None:
            self._decide(trial, decision)

    def _decide(self, trial: LearnerTrial, decision: Decision) -> None:
        self._trial = None
        returns = trial.returns
        if decision.passed:
            self.state.promote(
                Certified(
                    policy=trial.candidate.policy,
                    weights=trial.candidate.weights,
                    floor=trial.plan.floor,
                    level=returns.level,
                    learner_level=trial.learner_level,
                    has_passed=True,
                )
            )
            self.state.restarts.note_pass()
            self.set_conditions(
                replace(self.state.conditions, floor=trial.plan.floor, suspended=frozenset())
            )
        else:
            self._scout.note_refusal(trial.learner_level, self.state.steps)
        self._enter(decision, mean_return=returns.mean)

    def _enter(
        self,
        decision: Decision,
        *,
        mean_return: float,
        went_back: bool = False,
        floor_reset: bool = False,
    ) -> None:
        record = Iteration(
            episodes=len(self.state.ledger),
            timesteps=self.state.steps,
            mean_return=mean_return,
            policy=self.certified.policy,
            decision=decision,
            went_back=went_back,
            floor_reset=floor_reset,
        )
        self.state.history.append(record)
        self._record(record)

    def _after_refill(self, outcomes: np.ndarray) -> None:
        state = self.state
        self._streak.append(outcomes)
        if not state.ledger.debt.any() or not self._is_dealing:
            return
        state.restarts.refills += 1
        failing = refills.accounts_not_refilled(
            self._streak, self.terms, self._specs, state.ledger.debt
        )
        if not failing:
            return
        streak = np.array(self._streak)
        means = streak.mean(axis=0)
        episodes = len(streak)
        self._streak = []
        if not self.certified.has_passed and 0 not in failing:
            suspended = state.conditions.suspended | set(failing)
            self.set_conditions(replace(state.conditions, suspended=suspended))
            self._warn_of(frozenset(failing))
        elif self.certified.has_passed and (0 not in failing or state.lineage[-2].level > means[0]):
            self._go_back(mean_return=float(means[0]), episodes=episodes)
        elif self.gate.options.moves and not any(_moved_the_floor(each) for each in state.history):
            self._measure_floor_again(streak[:, 0])
        else:
            which = "certified" if self.certified.has_passed else "starting"
            raise ValueError(
                f"no certified policy can refill the balance: the {which} policy's last {episodes} "
                f"episodes averaged {means[0]:.5g}, and the floor is {self.terms.floors[0]:.5g}. "
                "If the env has changed, start a new SafeLearner. Otherwise pass a lower "
                "rho_minus, a larger margin or a larger loss_budget"
            )

    def _go_back(self, *, mean_return: float, episodes: int) -> None:
        """Undo the last pass, whose policy has fallen short on its own episodes."""
        if self._trial is not None:
            self._decide(self._trial, self._trial.cancel())
        conditions = self.state.conditions
        gate = self.gate.at(Floor(value=conditions.floor), conditions.spec)
        why = (
            f"The certified policy's last {episodes} episodes show that it cannot refill the "
            "balance, so the one before it runs again, with its own floor."
        )
        self.state.lineage.pop()
        self.set_conditions(replace(conditions, floor=self.certified.floor))
        self._enter(gate.decline(conditions.spec, why), mean_return=mean_return, went_back=True)

    def _measure_floor_again(self, returns: np.ndarray) -> None:
        """Replace the first floor, which rested on a few lucky episodes of the starting policy."""
        if self._trial is not None:
            self._decide(self._trial, self._trial.cancel())
        conditions = self.state.conditions
        gate = self.gate.at(Floor(value=conditions.floor), conditions.spec)
        why = f"The starting policy's last {len(returns)} episodes show that its first were lucky."
        level = pilot.level_of(returns)
        pilot.set_first_floor(self.state, self.gate.options, level=level, learner_returns=[])
        self.set_conditions(self.state.conditions)
        decision = gate.decline(conditions.spec, why)
        self._enter(decision, mean_return=float(returns.mean()), floor_reset=True)

    def _warn_of(self, suspended: frozenset[int]) -> None:
        for place in sorted(suspended):
            constraint = self.accounts[place - 1].demand.constraint
            warnings.warn(
                f"the starting policy itself breaks '{constraint}', so no budget can be kept for "
                "that limit: nothing is promised for it until a policy has passed",
                stacklevel=2,
            )


def _moved_the_floor(record: Iteration) -> bool:
    return record.decision.passed or record.floor_reset
