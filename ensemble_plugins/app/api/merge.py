"""``merge`` for checkpoints, and ``distil`` for a user's own training loop."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from ensemble_plugins.app.api.runs import Options, Results
from ensemble_plugins.io.once import reading_once


def distil(student: nn.Module, teachers: Sequence[nn.Module], **settings: Any) -> Any:
    """Return a timm task that trains ``student`` on the teachers' mean logits.

    Args:
        student: the model to train. The average of the teachers is a good start.
        teachers: classifiers of any architecture with the student's classes. They are copied.
        **settings: ``temperature`` (4) divides the student's and the teachers' logits.
            ``label_weight`` (0) is the share of the loss that comes from the labels, which at 0
            are not needed. The others go to timm's ``ClassificationTask``, such as ``criterion``.
    """
    from ensemble_plugins.classification.ensemble import DistillationTask

    return DistillationTask(student, teachers, **settings)


def merge(
    checkpoints: Sequence[str | Path],
    *,
    work_dir: str | Path,
    data: str | Path | None = None,
    config: str | Path | None = None,
    model: str | None = None,
    labels: str | Path | Sequence[str] | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    method: str = "auto",
    cfg_options: Options = (),
    classes: str | None = None,
    columns: str | Mapping[str, str] | None = None,
    images: str | Path | None = None,
    multi_label: bool | None = None,
    overwrite: bool = False,
    device: str | None = None,
) -> Results:
    """Merge trained models into ``final.pth`` in ``work_dir``, and return the metrics.

    If ``data`` has validation images that no model trained on, the result scores at least as well
    on them as the best input model. If their weights cannot be averaged, that holds only for the
    models with the first one's architecture and preprocessing.

    Args:
        checkpoints: from 2 to 64 files, or one of a TreeNet.
        work_dir: where the results go.
        data: images on which to choose, distil and score. Without them, the weights are averaged.
        config: the recipe for distilling, by default that of the first checkpoint.
        method: ``"average"``, ``"distil"``, or ``"auto"``, which distils what it cannot average.
        model: for state dicts, as for ``load``. So are ``labels`` and ``model_kwargs``.
        cfg_options: as for ``train``. So are the keywords that follow it.
    """
    from mmengine import Config

    from ensemble_plugins.app.api.jobs import job_named
    from ensemble_plugins.app.api.sources import open_checkpoint
    from ensemble_plugins.app.engine.config.editing import set_data_root
    from ensemble_plugins.app.engine.config.errors import config_errors
    from ensemble_plugins.app.engine.config.loading import apply_options, load_config
    from ensemble_plugins.app.engine.config.stored import recipe_of
    from ensemble_plugins.app.engine.data.selection import forget_table, read_alike, set_reading
    from ensemble_plugins.app.engine.data.trained_on import imported
    from ensemble_plugins.app.engine.merge import (
        check_member_count,
        members_of,
        merge,
        with_student_options,
    )
    from ensemble_plugins.app.engine.run import Run
    from ensemble_plugins.app.engine.runner.devices import (
        announce_device,
        choose_device,
        join_ranks,
    )
    from ensemble_plugins.app.engine.runner.process import restoring_process_state
    from ensemble_plugins.io.atomic import naming_full_disk
    from ensemble_plugins.io.formats import job_of

    if isinstance(checkpoints, str | Path) or not checkpoints:
        raise ValueError(f"give a list of checkpoints, got {checkpoints!r}")
    folder, device, data = Path(work_dir), choose_device(device), Path(data) if data else None
    check_member_count(len(checkpoints), least=1)
    with restoring_process_state(), reading_once(), naming_full_disk(folder):
        read = [
            open_checkpoint(Path(path), model, labels, model_kwargs, multi_label=multi_label)
            for path in checkpoints
        ]
        recipe = load_config(str(config), cfg_options) if config else None
        jobs = [job_of(item.content, item.config) or (recipe and recipe.job) for item in read]
        wanted = str(recipe.job if recipe else jobs[0])
        for item, name in zip(read, jobs, strict=True):
            if not name:
                raise ValueError(f"{item.path} does not say which model it is: pass --model")
            if name != wanted:
                raise ValueError(f"{item.path} is a {name} model: merge it apart from {wanted}")
        job = job_named(wanted)
        # The ranks meet before there is a recipe, if that is to come from the members.
        machine: Any = [option for option in cfg_options if option.startswith("env_cfg")]
        if isinstance(cfg_options, Mapping):
            machine = {key: cfg_options[key] for key in machine}
        apply_options(environment := recipe or Config(), machine)
        device = join_ranks(device, (environment.get("env_cfg") or {}).get("dist_cfg"))

        def attach(settings: Config) -> Config:
            set_reading(settings, classes, columns, images, multi_label)
            if data is not None:
                set_data_root(settings, data)
            read_alike(settings)
            return settings

        recipe = recipe and attach(recipe)
        with config_errors():
            flags = {
                "class_folders": classes,
                "columns": columns,
                "images": images,
                "multi_label": multi_label,
            }
            source = recipe.train_dataloader.dataset if recipe else {"data_root": data, **flags}
            given = recipe, source if data else None
            read = [c if c.config else imported(job.import_checkpoint(c, *given)) for c in read]
            members = members_of(job, read)
        if data is not None and recipe is None:
            forget_table(recipe := recipe_of(members[0], wanted), unless=data)
            apply_options(recipe, cfg_options)
            members = with_student_options(members, recipe)
            attach(recipe)
        elif len(cfg_options) > len(machine) and recipe is None:
            raise ValueError("--cfg-options has nothing to change without --data or --config")
        announce_device(device)
        run = Run(job, recipe or Config(), folder, device, overwrite=overwrite)
        return Results(merge(run, members, method, has_data=data is not None), folder)
