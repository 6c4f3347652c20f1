"""``merge`` for checkpoints, and ``distil`` for a user's own training loop."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from ensemble_plugins.api.runs import Options, Results


def distil(student: nn.Module, teachers: Sequence[nn.Module], **settings: Any) -> Any:
    """Return a timm training task in which ``student`` learns from ``teachers``.

    ``ensemble_plugins.classification.distillation.distil`` lists the ``settings``.
    """
    from ensemble_plugins.classification import distillation

    return distillation.distil(student, teachers, **settings)


def _class_names(data: Path | None, classes: str | None) -> list[str]:
    from ensemble_plugins.io.labelled import class_names
    from ensemble_plugins.io.splits import read_parts

    return [] if data is None else class_names(read_parts(data, classes or "top")["train"])


def merge(
    checkpoints: Sequence[str | Path],
    *,
    work_dir: str | Path,
    data: str | Path | None = None,
    config: str | Path | None = None,
    method: str = "auto",
    cfg_options: Options = (),
    classes: str | None = None,
    overwrite: bool = False,
    device: str | None = None,
) -> Results:
    """Merge trained models into ``final.pth`` in ``work_dir``, and return the metrics.

    With ``data``, the result is at least as good on its validation split as the best of them.
    """
    from ensemble_plugins.api.jobs import job_named
    from ensemble_plugins.engine import config as configs
    from ensemble_plugins.engine.checkpoint import Checkpoint
    from ensemble_plugins.engine.fit import config_errors
    from ensemble_plugins.engine.machine import choose_device, join_ranks
    from ensemble_plugins.engine.merge_files import members_of, merge_files
    from ensemble_plugins.engine.merger import merger_of
    from ensemble_plugins.engine.process import left_as_it_was
    from ensemble_plugins.engine.recipe import recipe_of
    from ensemble_plugins.io.atomic import naming_full_disk
    from ensemble_plugins.io.formats import job_of

    if isinstance(checkpoints, str | Path) or not checkpoints:
        raise ValueError(f"give a list of checkpoints, got {checkpoints!r}")
    folder, device, data = Path(work_dir), choose_device(device), Path(data) if data else None
    with left_as_it_was(), naming_full_disk(folder):
        read = [Checkpoint.read(path) for path in checkpoints]
        recipe = configs.load_config(str(config), cfg_options) if config else None
        jobs = [job_of(item.content, item.config) or (recipe and recipe.job) for item in read]
        wanted = str(recipe.job if recipe else jobs[0])
        for item, name in zip(read, jobs, strict=True):
            if not name:
                raise ValueError(f"{item.path} does not say which model it is: pass --config")
            if name != wanted:
                raise ValueError(f"{item.path} is a {name} model: merge it apart from {wanted}")
        job = job_named(wanted)
        join_ranks(device, ((recipe or {}).get("env_cfg") or {}).get("dist_cfg"))

        def attach(settings: Any) -> None:
            if classes is not None:
                configs.set_class_folders(settings, classes)
            if data is not None:
                configs.set_data_root(settings, data)

        names = []
        if not all(item.config for item in read) and data is not None:
            if wanted == "classification":
                names = _class_names(data, classes)
            elif recipe:  # which fills in the sizes that follow from the data
                attach(recipe)
                job.configure(recipe, None)
        with config_errors():
            members = members_of(job, [merger_of(job).adopt(item, recipe, names) for item in read])
        if data is not None and recipe is None:
            recipe = recipe_of(members[0], wanted)
            configs.apply_options(recipe, cfg_options)
        elif cfg_options and recipe is None:
            raise ValueError("--cfg-options has nothing to change without --data or --config")
        if recipe:
            attach(recipe)
        options: dict[str, Any] = {"method": method, "device": device, "overwrite": overwrite}
        return Results(
            merge_files(job, members, recipe if data else None, folder, **options), folder
        )
