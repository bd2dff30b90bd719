"""The probe for state that outlives a reset, such as a position in a data set.

Such an env's episodes are not independent draws, and since each block of episodes has new copies
of it, only its first rows would ever be played. The probe plays the same seeds in fresh copies and
in one that it goes on using. It refuses the env only if the fresh ones always agree, and the used
one keeps differing from them.
"""

import enum
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import gymnasium as gym
import numpy as np

from safe_rl import _random
from safe_rl.data.collect.replays import Player, Replay, differ
from safe_rl.data.episodes import Episodes
from safe_rl.data.signals import Wanted
from safe_rl.env_checks import changes, rewinding, specimens
from safe_rl.env_checks.specimens import Specimen
from safe_rl.policies.base import Policy

_SEEDS = 30
# To keep the probe cheap, it ends sooner where episodes are long: after this many steps without a
# difference, though never before two seeds. No play goes on for longer than _LONGEST steps.
_STEPS = 2000
_FEWEST_SEEDS = 2
_LONGEST = 5000
# If nothing outlives a reset, a difference is as likely to show between two fresh plays as in the
# used one. So the used one shows this many before the fresh ones show any with chance 2^-14, 6e-5.
_DIFFERENCES = 14
# After a first difference the probe looks this many times as long for each next one, since a
# difference in the chance of a reward shows in only some plays.
_PATIENCE = 4
# Neighbouring rows of a sorted data set are too alike to tell apart. So a used copy that visibly
# remembers something is probed once more, with up to this many steps of use between the seeds.
_STEPS_BETWEEN = 30
# A later policy gets a probe of its own if it takes, in this share of its steps, an action that
# the probes so far have tried fewer than this many times.
_COMMON_SHARE = 0.2
_WELL_TRIED = 5

_REMEDY = (
    "draw the row or the starting state from self.np_random in reset, after "
    "super().reset(seed=seed), and set up everything else anew there. If that state is harmless, "
    "pass probe=False (--no-probe)"
)
_OWN_STATE = (
    "the env keeps state from one episode to the next, such as a position in a data set: from the "
    "same seed, a used copy plays differently from fresh ones. Its episodes are not independent, "
    f"which voids the guarantee; {_REMEDY}"
)
_COUNTERS = (
    "the env keeps state from one episode to the next, such as a position in a data set: the same "
    "seed plays alike only when its counters are put back, be they on the env, on its class or "
    f"global. Its episodes are not independent, which voids the guarantee; {_REMEDY}"
)
_ITERATOR = (
    "the env keeps state from one episode to the next: it holds an iterator ({kind}), as over the "
    "rows of a data set, and the same seed does not give the same episode twice. Its episodes are "
    f"not independent, which voids the guarantee; {_REMEDY}"
)
_ASSUMED = "The env is assumed to keep no state from one episode to the next: "
_SKIPPED = _ASSUMED + "probe=False skipped that check."
_OUT_OF_REACH = _ASSUMED + "it could not be probed, since no copy of it can leave its workers."


class Probed(Protocol):
    """What a probe needs of a `Source`."""

    env: Any
    probe: bool
    known: bool
    wanted: Wanted
    kept: list[gym.Env]

    @property
    def factory(self) -> Callable[[], gym.Env] | None: ...

    def new_copy(self) -> gym.Env: ...


class Prober:
    """Probes one source's env, and remembers what has been checked."""

    def __init__(self) -> None:
        self._passed = False
        self._out_of_reach = False
        self._tried: dict[int, int] = {}  # how often the probes have taken each discrete action

    def assumptions(self, source: Probed) -> list[str]:
        """What results must state, if the check was not made."""
        if not source.probe:
            return [_SKIPPED]
        return [_OUT_OF_REACH] if self._out_of_reach else []

    def check_once(self, source: Probed, policy: Policy, horizon: int, seed: int) -> None:
        """Refuse an env with state that outlives a reset, unless it has already passed."""
        if source.probe and not self._passed and not source.known:
            self._check(source, policy, horizon, seed)
            self._passed = True

    def check_other_actions(
        self, source: Probed, policy: Policy, episodes: Episodes, seed: int
    ) -> None:
        """Probe again if these episodes rest on an action that the probe has hardly tried.

        An incumbent that never makes the offer cannot show whose turn it is to get one.
        """
        if not self._tried:
            return
        actions, counts = np.unique(episodes.actions, return_counts=True)
        common = actions[counts >= _COMMON_SHARE * counts.sum()].tolist()
        untried = [action for action in common if self._tried.get(action, 0) < _WELL_TRIED]
        if untried:
            self._check(source, policy, episodes.spec.horizon, _random.derive(seed, "again"))
            self._tried |= dict.fromkeys(untried, _WELL_TRIED)

    def _check(self, source: Probed, policy: Policy, horizon: int, seed: int) -> None:
        if source.factory is not None:
            found = [specimens.of_factory(source.new_copy)]
        else:
            found = specimens.of_env(source.kept[0] if source.kept else source.env)
        player = Player(policy, min(horizon, _LONGEST), source.wanted)
        try:
            for specimen in found:
                trial = _Trial(specimen, player, _random.derive(seed, "probe"))
                if not trial.run():
                    self._out_of_reach = True
                if isinstance(policy.action_space, gym.spaces.Discrete):
                    for action in itertools.chain.from_iterable(trial.actions):
                        self._tried[int(action)] = self._tried.get(int(action), 0) + 1
        finally:
            player.generators.give_back()


class Finding(enum.Enum):
    """How a used env's plays compare with fresh ones from the same seeds."""

    ALIKE = enum.auto()
    USED_DIFFERS = enum.auto()
    FRESH_DIFFER = enum.auto()


def compare(
    fresh: Callable[[int], Replay], used: Callable[[int], Replay], seeds: list[int]
) -> Finding:
    """Play the seeds in turn in both ways, and stay with a seed for as long as the two differ."""
    references: dict[int, Replay] = {}
    differences = 0
    position = 0
    quiet_plays = 0
    quiet_steps = 0
    while differences < _DIFFERENCES:
        patience = _PATIENCE if differences else 1
        has_looked_enough = quiet_plays >= patience * len(seeds) or (
            quiet_steps >= patience * _STEPS and quiet_plays >= patience * _FEWEST_SEEDS
        )
        if has_looked_enough:
            return Finding.ALIKE
        seed = seeds[position % len(seeds)]
        replay = fresh(seed)
        if differ(references.setdefault(seed, replay), replay):
            return Finding.FRESH_DIFFER
        if differ(replay, used(seed)):
            differences += 1
            quiet_plays = 0
            quiet_steps = 0
        else:
            position += 1
            quiet_plays += 1
            quiet_steps += 2 * len(replay)
    return Finding.USED_DIFFERS


class _Trial:
    """The probe of one specimen. It tries each way to a fresh env until one gives equal plays.

    Attributes:
        actions: What the policy did in the plays of the used env.
    """

    def __init__(self, specimen: Specimen, player: Player, seed: int) -> None:
        self._specimen = specimen
        self._player = player
        self._seed = seed
        self._seeds = [_random.derive(seed, "replay", number) for number in range(_SEEDS)]
        self._other_seeds = (_random.derive(seed, "other", n) for n in itertools.count())
        self.actions: list[np.ndarray] = []

    def run(self) -> bool:
        """Raise ValueError if state outlives a reset. Returns whether the env could be probed."""
        if self._can_copy():
            with self._fresh_copy() as used:
                refusal = self._run_with_copies(used)
        elif self._specimen.env is not None:
            refusal = self._run_in_place(self._specimen.env)
        else:
            return False
        if refusal is not None:
            raise ValueError(refusal)
        return True

    def _run_with_copies(self, used: Any) -> str | None:
        """The reason to refuse an env that can be copied, if there is one."""
        # A collection gives `reset` a seed only once, and a seed may send a cursor back to its
        # start. So the first way reseeds the generators behind the env's back. The second is for
        # an env with a generator out of reach, which only `reset` can seed.
        self._player.seed_env(used, next(self._other_seeds))
        self._play_used(used, next(self._other_seeds), pass_seed=False)
        finding = self._compare_with_copies(used, pass_seed=False)
        if finding is Finding.ALIKE:
            return self._look_further(used)
        if finding is Finding.FRESH_DIFFER:
            finding = self._compare_with_copies(used, pass_seed=True)
        if finding is not Finding.FRESH_DIFFER:
            return _OWN_STATE if finding is Finding.USED_DIFFERS else None
        with self._fresh_copy() as other:
            shared = rewinding.iterators(other)
        return self._compare_by_rewinding(used, shared, pass_seed=True)

    def _compare_with_copies(self, used: Any, *, pass_seed: bool) -> Finding:
        def play_fresh(seed: int) -> Replay:
            with self._fresh_copy() as env:
                if not pass_seed:
                    self._player.seed_env(env, next(self._other_seeds))
                return self._player.play(env, seed, pass_seed=pass_seed)

        def play_used(seed: int) -> Replay:
            return self._play_used(used, seed, pass_seed=pass_seed)

        return compare(fresh=play_fresh, used=play_used, seeds=self._seeds)

    def _run_in_place(self, env: Any) -> str | None:
        """The reason to refuse an env that cannot be copied, if there is one."""

        def play(seed: int) -> Replay:
            return self._play_used(env, seed, pass_seed=False)

        self._player.seed_env(env, next(self._other_seeds))
        if compare(fresh=play, used=play, seeds=self._seeds) is Finding.ALIKE:
            return None
        return self._compare_by_rewinding(env, rewinding.iterators(env), pass_seed=True)

    def _look_further(self, used: Any) -> str | None:
        """Go further along a data set, if the env may hold one and its episodes are short."""
        between = int(_STEPS_BETWEEN // np.mean([len(actions) for actions in self.actions]))
        if between < 2:
            return None
        self._player.play(used, self._seeds[0], pass_seed=False)
        before = changes.describe(used)
        self._player.play(used, self._seeds[0], pass_seed=False)
        iterators = rewinding.iterators(used)
        if not iterators and changes.describe(used) == before:
            return None
        try:
            return self._compare_by_rewinding(used, iterators, pass_seed=False, between=between)
        except Exception:  # the env need not bear more use than a collection would make of it
            return None

    def _compare_by_rewinding(
        self, env: Any, iterators: dict[int, Any], *, pass_seed: bool, between: int = 0
    ) -> str | None:
        """The reason to refuse an env, for which putting its counters back stands for a new copy.

        Args:
            env: The env to play in.
            iterators: By their id, those to blame if even then a seed does not repeat.
            pass_seed: Whether `reset` is given each seed.
            between: How many more episodes the used env plays before each seed.
        """
        start = rewinding.Bookmark(env)
        latest = start

        def play_fresh(seed: int) -> Replay:
            start.rewind()
            return self._player.play(env, seed, pass_seed=pass_seed)

        def play_used(seed: int) -> Replay:
            nonlocal latest
            latest.rewind()
            if between:
                self._player.use(env, between, next(self._other_seeds))
            replay = self._player.play(env, seed, pass_seed=pass_seed)
            latest = rewinding.Bookmark(env)
            return replay

        # An iterator goes on in both kinds of play, so it shows only when a seed comes round again.
        seeds = 2 * self._seeds[: _SEEDS // 2] if iterators else self._seeds
        try:
            play_used(next(self._other_seeds))
            finding = compare(fresh=play_fresh, used=play_used, seeds=seeds)
        finally:
            start.rewind()
        if finding is Finding.USED_DIFFERS:
            return _COUNTERS
        lasting = iterators.keys() & rewinding.iterators(env).keys()
        if finding is Finding.FRESH_DIFFER and lasting:
            return _ITERATOR.format(kind=type(iterators[lasting.pop()]).__name__)
        return None

    def _play_used(self, env: Any, seed: int, *, pass_seed: bool) -> Replay:
        replay = self._player.play(env, seed, pass_seed=pass_seed)
        self.actions.append(replay.actions)
        return replay

    def _can_copy(self) -> bool:
        """Whether there are copies that work. A factory's own errors are not hidden."""
        if self._specimen.make is None or self._specimen.closes_copies:
            return self._specimen.make is not None
        try:
            self._player.seed_env(self._specimen.make(), next(self._other_seeds))
        except Exception:  # what cannot be copied raises errors of many kinds
            return False
        return True

    @contextmanager
    def _fresh_copy(self) -> Iterator[Any]:
        """A new copy. What its constructor draws, such as an order of rows, is alike in all."""
        make: Any = self._specimen.make
        self._player.generators.reseed([make], self._seed)
        env = make()
        try:
            yield env
        finally:
            if self._specimen.closes_copies:
                env.close()
