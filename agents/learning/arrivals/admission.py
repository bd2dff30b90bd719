"""Adding episodes from outside to those that wait for an agent's next iteration."""

import dataclasses

import numpy as np

from safe_rl import _random, identity
from safe_rl.agents.learning import holding
from safe_rl.agents.learning.algorithm import Algorithm
from safe_rl.agents.learning.arrivals import authorship, forms, repeats
from safe_rl.agents.learning.progress import Progress
from safe_rl.data import unreported
from safe_rl.data.episodes import Episodes
from safe_rl.data.joining import concatenate

_SHUFFLE = 0x0B5E  # a purpose for `identity.position` that nothing else uses
_FAIR_SAMPLE = (
    "The agent was given every episode that began, in an order unrelated to their outcomes."
)
_NEW_UNITS = "A unit that the agent has learnt from is not tested, so the bound is on new units."
_REPEATED = (
    "{count:,} of these episodes were observed before, by their ids or their cells, and are left "
    "out. If they are new, give each episode an id that no other has had."
)
_FOREIGN = (
    "{count:,} of these episodes are left out, because the agent's policies did not play them, or "
    "not all of their table. Act with agent.policy, and log its probabilities unrounded."
)
_UNCERTAIN = (
    "Several of the agent's policies played this table, and there is no telling which played each "
    "episode, so it only trains. Observe each policy's episodes apart."
)


def admit(algorithm: Algorithm, progress: Progress, given: Episodes) -> tuple[Progress, list[str]]:
    """Return the progress with the episodes that may be used, and warnings about any others.

    Raises:
        ValueError: If the episodes do not suit the agent. None of them has then been taken.
    """
    if not len(given):
        return progress, []
    forms.check_kind(given, progress.policy)
    is_new = repeats.are_new(given, _known(algorithm, progress))
    warnings = [] if is_new.all() else [_REPEATED.format(count=len(given) - is_new.sum())]
    if not is_new.any():
        return progress, warnings
    new = _in_fair_order(given if is_new.all() else given[is_new])

    is_named = authorship.names_its_policies(new)
    attribute = authorship.by_fingerprint if is_named else authorship.by_probabilities
    attribution = attribute(progress, new)
    foreign = len(new) - sum(map(len, attribution.parts))
    if foreign:
        warnings.append(_FOREIGN.format(count=foreign))
    if foreign and not is_named and len(new) < repeats.LARGE_TABLE:
        # Other small tables of that policy's may have passed for the agent's, by their actions.
        progress = progress.without_untested()
    if not attribution.parts:
        return progress, warnings

    own = concatenate(attribution.parts)
    progress = progress.having_observed(own.identities)
    changes_spec = unreported.needs_whole_episodes(own, progress.spec)
    if changes_spec:
        progress = progress.under_spec(unreported.whole(progress.spec))
        algorithm.gate.method.estimator.check_applies(progress.spec)
    episodes = _in_own_form(algorithm, progress, own)
    if not attribution.is_certain:
        warnings.append(_UNCERTAIN)
        return _training_on(algorithm, progress.with_counted(episodes), episodes), warnings
    if changes_spec:
        return _with_fresh_test(algorithm, progress, episodes), warnings
    return progress.with_pending(episodes), warnings


def _known(algorithm: Algorithm, progress: Progress) -> identity.Ledger:
    """Return the episodes that the agent has been given, has collected or has tested."""
    return identity.merge(
        progress.observed, progress.trained_on, progress.start.fitted_on, algorithm.gate.tested
    )


def _in_fair_order(episodes: Episodes) -> Episodes:
    """Shuffle episodes unless they are in start order. A table may be sorted by its rewards."""
    if episodes.in_start_order:
        return episodes
    return episodes[np.argsort(identity.position(episodes.identities, _SHUFFLE), kind="stable")]


def _in_own_form(algorithm: Algorithm, progress: Progress, episodes: Episodes) -> Episodes:
    """Return the episodes as if the agent had collected them, after checking that they suit it."""
    episodes = forms.in_spaces(forms.under_spec(episodes, progress.spec), progress.policy)
    if episodes.identities[:, identity.SOURCE].any():
        first_label = _random.derive(algorithm.settings.seed, "observed") + progress.episodes
        episodes = forms.relabelled(episodes, first_label)
    notes = [_FAIR_SAMPLE]
    if identity.units(episodes.identities) is not None:
        notes.append(_NEW_UNITS)
    episodes = dataclasses.replace(episodes, assumptions=(*episodes.assumptions, *notes))

    held = next((part for part in (*progress.pending, progress.train) if part), None)
    if held is not None:
        episodes = forms.like(episodes, held)
        concatenate([holding.stretch(held, 0, 1), holding.stretch(episodes, 0, 1)])  # or it raises
    forms.check_constraints(episodes, algorithm.gate.options.constraints)
    return episodes


def _with_fresh_test(algorithm: Algorithm, progress: Progress, episodes: Episodes) -> Progress:
    """Begin the test anew after the first unreported episode, which has changed the estimator.

    A test's estimator must not depend on its own episodes, so those up to that one only train.
    """
    used = int(unreported.of_return(episodes).argmax()) + 1
    seen = holding.stretch(episodes, 0, used)
    waiting = [part for part in (progress.test, *progress.pending, seen) if part is not None]
    progress = progress.with_counted(seen).without_untested()
    progress = _training_on(algorithm, progress, concatenate(waiting))
    if used < len(episodes):
        progress = progress.with_pending(holding.stretch(episodes, used))
    return progress


def _training_on(algorithm: Algorithm, progress: Progress, episodes: Episodes) -> Progress:
    """Give episodes to the search, untested."""
    if progress.test and identity.share_a_unit(progress.test.identities, [episodes.identities]):
        progress = progress.without_untested()
    progress = progress.with_range_widened(episodes)
    return progress.with_training(episodes, algorithm.settings, algorithm.search)
