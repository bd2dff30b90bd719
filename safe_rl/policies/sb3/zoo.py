"""rl-zoo run folders, read without importing rl-zoo: it patches Gymnasium when imported."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from safe_rl._types import PathLike
from safe_rl.env_checks import recipes
from safe_rl.storage import archive


class _Loader(yaml.SafeLoader):
    """A `_Loader` reads the Python tags in rl-zoo's YAML without running any code."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuse a repeated key. YAML forbids one, but PyYAML would let the last value win."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            name = str(key.value)
            if name in seen and name != "<<":  # which merges in another mapping
                raise yaml.MarkedYAMLError(
                    problem=f"found {name} again", problem_mark=key.start_mark
                )
            seen.add(name)
        return node


def _python_tag(loader: _Loader, suffix: str, node: yaml.Node) -> Any:
    """Return a dict for an OrderedDict, and an inert name or list for any other Python object."""
    if suffix.startswith("name:"):
        return suffix.removeprefix("name:")
    if not isinstance(node, yaml.SequenceNode):
        return None
    items = loader.construct_sequence(node, deep=True)
    return dict(*items) if suffix == "object/apply:collections.OrderedDict" else items


_Loader.add_multi_constructor("tag:yaml.org,2002:python/", _python_tag)


@dataclass(frozen=True)
class Run:
    """A `Run` holds what an rl-zoo run folder says about one of its models.

    Attributes:
        model: The zip that was asked for.
        final: The model as training left it, which may be another than `model`.
        statistics: Where the run keeps its VecNormalize, if it used one.
        frame_stack: How many frames the run stacked.
        recipe: How the run built its env.
    """

    model: Path
    final: Path
    statistics: Path | None
    frame_stack: int
    recipe: recipes.Recipe


def locate(path: PathLike) -> tuple[Path, Run | None]:
    """Return the model's file that a path stands for, and its run if it has one."""
    found = archive.existing(path)
    run = read_run(found)
    return (run.model if run else found), run


def read_run(path: Path) -> Run | None:
    """Return the run of a folder or of a model inside one, or None for a zip that stands alone.

    The settings are in a subfolder named after the env or, as on Hugging Face, beside the model.
    """
    folder = path if path.is_dir() else path.parent
    found = [
        file.parent
        for file in [*folder.glob("*/config.yml"), *folder.glob("config.yml")]
        if file.with_name("args.yml").exists()
    ]
    if len(found) != 1:
        if path.is_dir():
            raise ValueError(f"{path} is not an rl-zoo run; pass logs/<algo>/<env>_<id>, or a zip")
        return None
    settings = found[0]
    config = read_yaml(settings / "config.yml")
    args = read_yaml(settings / "args.yml")
    env_id = args.get("env", settings.name)
    if settings == folder:  # as on Hugging Face
        final = folder / f"{args.get('algo')}-{env_id.replace('/', '-')}.zip"
        statistics = folder / "vec_normalize.pkl"
    else:
        final = folder / f"{settings.name}.zip"
        statistics = settings / "vecnormalize.pkl"
    if path.is_dir() and not final.exists():
        others = sorted(file.name for file in folder.glob("*.zip"))
        remedy = f"name one of its others, such as {others[0]}" if others else "finish the run"
        raise ValueError(f"the run has no final model {final}; {remedy}")
    recipe = recipes.of(env_id, config)
    recipe["kwargs"] |= args.get("env_kwargs") or {}
    return Run(
        model=final if path.is_dir() else path,
        final=final,
        statistics=statistics if config.get("normalize") else None,
        frame_stack=int(config.get("frame_stack") or 1),
        recipe=recipe,
    )


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the mapping in a YAML file, read without running any code."""
    try:
        content = yaml.load(path.read_bytes(), _Loader)
    except (yaml.YAMLError, TypeError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", error)
        where = f"line {mark.line + 1} of {path}" if mark else path
        remedy = "indent with spaces, not tabs" if r"'\t'" in str(cause) else "correct it"
        raise ValueError(f"{where} is not valid YAML ({cause}); {remedy}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} does not map names to values; correct or restore it")
    return content
