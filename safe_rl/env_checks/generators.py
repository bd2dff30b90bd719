"""Finding, saving, restoring and reseeding the random generators of NumPy, Python and torch."""

import pickle
import random
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from safe_rl.env_checks import reach


def is_generator(thing: Any) -> bool:
    """Return whether `thing` is a random generator whose state can be set."""
    torch = sys.modules.get("torch")  # slow to import, and only an env that did so can use it
    if torch is not None and isinstance(thing, torch.Generator):
        return True
    kinds = (np.random.BitGenerator, np.random.Generator, np.random.RandomState, random.Random)
    return isinstance(thing, kinds) and not isinstance(thing, random.SystemRandom)


def within_reach(roots: Sequence[Any]) -> list[Any]:
    """Return the global generators, and those that the roots' attributes and code refer to.

    Generators that share one stream are returned once.
    """
    torch = sys.modules.get("torch")
    # These functions are methods of the global generators, so a walk from them finds those.
    methods_of_globals = [np.random.random_sample, random.random]
    found: dict[int, Any] = {}
    for _, thing in reach.walk([*methods_of_globals, *roots]):
        if is_generator(thing):
            found.setdefault(id(_engine(thing)), thing)
    if torch is not None:
        # A generator's seed depends on its place in this list. Torch's comes last, so that the
        # others' places do not depend on whether torch is loaded.
        found.pop(id(torch.default_generator), None)
        found[id(torch.default_generator)] = torch.default_generator
    return list(found.values())


def state(generator: Any) -> bytes:
    """Return a generator's state. Two generators with equal states draw the same numbers."""
    generator = _engine(generator)
    if isinstance(generator, np.random.BitGenerator):
        return pickle.dumps(generator.state)
    if isinstance(generator, random.Random):
        return pickle.dumps(generator.getstate())
    return generator.get_state().numpy().tobytes()


def restore(generator: Any, saved: bytes) -> None:
    """Put a generator back into a state that `state` returned."""
    generator = _engine(generator)
    if isinstance(generator, np.random.BitGenerator):
        generator.state = pickle.loads(saved)
    elif isinstance(generator, random.Random):
        generator.setstate(pickle.loads(saved))
    else:
        torch = sys.modules["torch"]
        generator.set_state(torch.from_numpy(np.frombuffer(saved, np.uint8).copy()))


def reseed(generator: Any, seed: int) -> None:
    """Seed a generator in place, so that everything that refers to it draws the new stream."""
    generator = _engine(generator)
    if isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        generator.manual_seed(seed)


class Borrowed:
    """This reseeds generators for a while, and can put them back exactly as it found them."""

    def __init__(self) -> None:
        self._found: dict[int, tuple[Any, Any]] = {}  # each generator and its first state, by id

    def reseed(self, roots: Sequence[Any], seed: int) -> None:
        """Make whatever the generators within reach draw next depend on the seed alone."""
        for generator in within_reach(roots):
            # A RandomState draws normal values in pairs, and keeps the spare beside its stream.
            keeps_spare = isinstance(generator, np.random.RandomState)
            if id(generator) not in self._found:
                saved = generator.get_state(legacy=False) if keeps_spare else state(generator)
                self._found[id(generator)] = (generator, saved)
            reseed(generator, seed)
            if keeps_spare:
                generator.set_state(generator.get_state(legacy=False) | {"has_gauss": 0})

    def give_back(self) -> None:
        """Put every generator back into the state that it had before it was first reseeded."""
        for generator, saved in reversed(self._found.values()):
            if isinstance(generator, np.random.RandomState):
                generator.set_state(saved)
            else:
                restore(generator, saved)


def _engine(generator: Any) -> Any:
    """Return the object that holds a generator's stream. For NumPy that is the bit generator."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator
    if isinstance(generator, np.random.RandomState):
        return generator._bit_generator  # noqa: SLF001 (NumPy has no public name for it)
    return generator
