"""The configs that a comparison trains: the ensemble, its baseline and its rivals."""

from mmengine import Config

from ensemble_plugins.app.engine.config.editing import baseline_of, overridden
from ensemble_plugins.app.engine.data.leaks import source_files
from ensemble_plugins.app.engine.stages import choose


def arms_of(config: Config) -> dict[str, Config]:
    if not any(map(config.get, ("baseline", "merge", "teachers"))):
        raise ValueError(
            "the config has no `baseline`: add the overrides that make the stock model"
        )
    rivals = config.get("rivals") or {}
    baseline = baseline_of(config)
    taken = ["baseline", "ensemble", *[choose.FOLDER] * bool(baseline.get("choose"))]
    if clashes := [name for name in rivals if name in taken or not name.isidentifier()]:
        raise ValueError(f"a rival cannot be called {clashes[0]!r}: rename it")
    arms = {"ensemble": overridden(config, {}), "baseline": baseline}
    arms |= {name: overridden(baseline, changes) for name, changes in rivals.items()}
    sources = {name for arm in arms.values() for name in source_files(arm)}
    for arm in arms.values():  # all are scored on the same images, which none of these has seen
        if others := sorted(sources.difference(source_files(arm))):
            arm.unseen_by = others
    return arms
