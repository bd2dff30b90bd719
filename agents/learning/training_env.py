"""The `training_env` of an agent's callbacks, through which a curriculum changes the env."""

from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from safe_rl.data.collect.source import Source
from safe_rl.env_checks import changes, wrappers
from safe_rl.env_checks.changes import Changes, Description
from safe_rl.env_checks.reach import Path

_KEPT = "kept"  # begins the paths that describe the first of a source's kept copies


class TrainingEnv:
    """A `TrainingEnv` shows a source's env to callbacks, and notices when they change it.

    The agent may play in copies of the env that the user gave, so a change must reach those too.
    Playing also moves an env's attributes, and such moves must not be taken for a change.

    Attributes:
        source: Where the agent's episodes come from.
        vec_env: The user's own VecEnv, or else a VecEnv that stands for all the copies that play.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self._changes = Changes(self._describe)
        self._changed = False
        self._is_being_played = False
        self._latest_arguments: dict[str, Any] = {}
        self._has_new_arguments = False
        self.vec_env: Any = source.env
        if isinstance(source.env, gym.Env):
            self.vec_env = _Copies(self)
        elif isinstance(source.env, gym.vector.VectorEnv):
            self.vec_env = _OfVectorEnv(self)

    def changed(self) -> bool:
        """Return whether the env's settings have been changed since this was last asked."""
        self._look_for_changes()
        changed = self._changed
        self._changed = False
        return changed

    def after_play(self) -> None:
        """Note that episodes have been played, which changes an env but not its settings."""
        self._changes.after_play()
        self._is_being_played = False

    def before_play(self) -> None:
        """Note that the env is about to be stepped, by the agent or by a callback's evaluation."""
        if not self._is_being_played:
            self._look_for_changes()
            self._is_being_played = True

    def before_call(self, name: str, arguments: list[Any]) -> list[gym.Env]:
        """Note a call that may change the env, and return the other copies that it must reach."""
        if self._is_being_played:
            self.after_play()
        if self.source.factory is not None:
            self._look_for_changes()
            self.source.keep_copies()
            self._changes.forget()
        # A call with other arguments than last time is taken for a change, even if what it sets
        # is also moved by play, such as a level that the next reset picks up and clears.
        latest = [changes.summary(argument) for argument in arguments]
        self._has_new_arguments |= self._latest_arguments.get(name, latest) != latest
        self._latest_arguments[name] = latest
        return self.source.kept

    def _look_for_changes(self) -> None:
        """Look for changes. If the copies do not follow one, play in the env that has it."""
        if self._is_being_played:
            self.after_play()
            return
        changed = self._changes.settings(count_all=self._has_new_arguments)
        self._has_new_arguments = False
        self._changed |= bool(changed)
        if not self._copies_follow(changed):
            self.source.drop_copies()
            self._changes.forget()

    def _describe(self) -> Description:
        """Describe the env that callbacks see, and the kept copy or the factory that plays."""
        source = self.source
        description = changes.describe(source.env)
        if source.kept:
            kept = changes.describe(source.kept[0])
            description |= {(_KEPT, *path): summary for path, summary in kept.items()}
        elif source.factory is not None:
            description |= changes.describe_function(source.factory)
        return description

    def _copies_follow(self, changed: set[Path]) -> bool:
        """Return whether the copies that play show a change too. One made to `envs[0]` does not."""
        source = self.source
        own = {path for path in changed if isinstance(path[0], int)}
        if not own or not (source.kept or source.factory):
            return True
        if source.kept:
            copied = changes.describe(source.kept[0])
            # A call may draw at random, and so change each copy in its own way.
            own = {path for path in own if (_KEPT, *path) not in changed}
        else:
            with source.new_copy() as fresh:
                copied = changes.describe(fresh)
        return not own & changes.differing(changes.describe(source.env), copied)


class _Copies(DummyVecEnv):
    """`_Copies` is a VecEnv of the user's one env, whose calls go to every copy that plays."""

    def __init__(self, owner: TrainingEnv) -> None:
        self._owner = owner
        super().__init__([lambda: owner.source.env])

    def reset(self) -> Any:
        self._owner.before_play()
        return super().reset()

    def step_wait(self) -> Any:
        self._owner.before_play()
        return super().step_wait()

    def render(self, mode: str | None = None) -> Any:
        if mode is not None and self.render_mode is None:
            raise ValueError(
                "the env has no render_mode; give the agent gymnasium.make(id, "
                "render_mode='rgb_array') in place of the id"
            )
        try:
            return super().render(mode)
        except gym.error.ResetNeeded:  # every episode so far was played in a copy
            self.reset()
            return super().render(mode)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        playing = self._owner.source.kept or self.envs
        return [playing[0].get_wrapper_attr(attr_name) for _ in self._get_target_envs(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        for own in self._get_target_envs(indices):
            for env in [own, *self._owner.before_call(attr_name, [value])]:
                _set(env, attr_name, value)

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        results = []
        for own in self._get_target_envs(indices):
            kept = self._owner.before_call(method_name, [*args, *kwargs.values()])
            answers = [_call(env, method_name, args, kwargs) for env in [*kept, own]]
            results.append(answers[0])  # that of a copy which plays
        return results


class _OfVectorEnv(VecEnv):
    """`_OfVectorEnv` lets callbacks read and change the copies of a Gymnasium vector env."""

    def __init__(self, owner: TrainingEnv) -> None:
        self._owner = owner
        source = owner.source
        super().__init__(source.env.num_envs, source.observation_space, source.action_space)

    def _in_copies(self, indices: VecEnvIndices, function: Any, *arguments: Any) -> list[Any]:
        """Return `function(copy, *arguments)` for each copy that `indices` names."""
        env = self._owner.source.env
        chosen = [range(self.num_envs)[index] for index in self._get_indices(indices)]
        if wrappers.is_made_of_copies(env):
            found = wrappers.by_process(env, _in_chosen, chosen, function, arguments)
            results = {index: result for part in found for index, result in part.items()}
            return [results[index] for index in chosen]
        if len(chosen) < self.num_envs:
            raise ValueError("this vector env has no separate copies; leave `indices` out")
        return [function(env.unwrapped, *arguments)] * self.num_envs

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._in_copies(indices, _get, attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._owner.before_call(attr_name, [value])
        self._in_copies(indices, _set, attr_name, value)

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        self._owner.before_call(method_name, [*args, *kwargs.values()])
        return self._in_copies(indices, _call, method_name, args, kwargs)

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return self._in_copies(indices, _is_wrapped, wrapper_class)

    def reset(self) -> Any:
        raise _not_for_stepping()

    def step_async(self, actions: Any) -> None:
        raise _not_for_stepping()

    def step_wait(self) -> Any:
        raise _not_for_stepping()

    def close(self) -> None:
        self._owner.source.env.close()


def _not_for_stepping() -> ValueError:
    return ValueError(
        "SB3 cannot step a Gymnasium vector env; give the evaluation an env of its own"
    )


def _in_chosen(
    copies: list[Any], first: int, chosen: list[int], function: Any, arguments: tuple[Any, ...]
) -> dict[int, Any]:
    """Call a function on the chosen ones of a process's copies, which are numbered from `first`."""
    numbered = enumerate(copies, start=first)
    return {index: function(env, *arguments) for index, env in numbered if index in chosen}


def _get(env: Any, name: str) -> Any:
    return env.get_wrapper_attr(name) if isinstance(env, gym.Env) else getattr(env, name)


def _set(env: Any, name: str, value: Any) -> None:
    """Set the attribute on the outermost layer that has it, or else on the env under them all."""
    layers = wrappers.shell(env)
    holder = next((layer for layer in layers if hasattr(layer, name)), layers[-1])
    setattr(holder, name, value)


def _call(env: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _get(env, name)(*args, **kwargs)


def _is_wrapped(env: Any, wrapper_class: type) -> bool:
    return any(isinstance(layer, wrapper_class) for layer in wrappers.shell(env))
