"""Building the Runner that trains or tests one model of a run."""

import gc
import uuid
from pathlib import Path
from typing import Any, cast

from mmengine import Config
from mmengine.dist import is_main_process
from mmengine.registry import DATASETS
from mmengine.runner import Runner

from ensemble_plugins.app.engine.checkpoints.checkpoint import config_text
from ensemble_plugins.app.engine.config.editing import overridden
from ensemble_plugins.app.engine.config.errors import config_errors
from ensemble_plugins.app.engine.data.trained_on import TrainedOnHook
from ensemble_plugins.app.engine.run import Run
from ensemble_plugins.app.engine.runner.devices import place_runner
from ensemble_plugins.app.engine.runner.hooks.divergence import DivergenceHook
from ensemble_plugins.app.engine.runner.hooks.ema import time_average_hook
from ensemble_plugins.app.engine.runner.hooks.progress import ProgressHook
from ensemble_plugins.app.engine.runner.hooks.saving import ResumableHook
from ensemble_plugins.app.engine.runner.hooks.teaching import FadeTeachersHook
from ensemble_plugins.app.engine.runner.hooks.validation import ValidationHook, validation_settings
from ensemble_plugins.app.engine.runner.precision import optim_wrapper_type
from ensemble_plugins.app.engine.runner.runner import QuietRunner
from ensemble_plugins.app.engine.workdir import files

_SPARING_HOOKS = (
    "CompiledOpsHook",
    "EMAHook",
    "LinearProbeHook",
    "NumClassCheckHook",
    "StartEmbedderHook",
    "WhitenEmbedderHook",
)
"""These leave the data set alone once training has begun."""


class _PlainConfig(Config):
    """A Runner asks for its config's text five times, and mmengine runs yapf on it each time."""

    @property
    def pretty_text(self) -> str:
        return config_text(self.to_dict())


def build_runner(config: Config, folder: Path, device: str, title: str, **keywords: Any) -> Runner:
    """``keywords`` go to the model, beside those of its config."""
    gc.collect()  # a finished Runner is a cycle, and would keep its model on the device
    # The Runner saves its config in the work folder, under the name of the file that it came from.
    config = _PlainConfig(config.to_dict(), filename=files.name_of_dump(config, folder))
    # mmengine keeps loggers and message hubs by name, for the life of the process.
    config.work_dir, config.experiment_name = str(folder), uuid.uuid4().hex[:8]
    config.default_hooks = {"checkpoint": None, **config.get("default_hooks", {})}
    if not config.get("val_cfg"):  # the Runner takes all three or none
        config.val_dataloader = config.val_evaluator = None
    place_runner(config, device)
    with config_errors():
        runner = cast(Any, type("Runner", (QuietRunner,), {"model_keywords": keywords})).from_cfg(
            config
        )
    runner.register_hook(DivergenceHook())
    if is_main_process():
        runner.register_hook(ProgressHook(title), "LOW")
    return runner


def build_trainer(run: Run, config: Config, folder: Path, title: str) -> Runner:
    """Build all that training needs. It goes on from ``last.pth`` if the folder has one."""
    config = overridden(config, {"resume": (folder / files.LAST).exists()})
    if config.resume:
        config.load_from = str(folder / files.LAST)
    if wrapper := optim_wrapper_type(config, run.device):
        config.optim_wrapper.type = wrapper
    if any(
        str(hook.get("type")) not in _SPARING_HOOKS for hook in config.get("custom_hooks") or ()
    ):
        # Workers that stay would miss what a hook tells the data set between epochs.
        config.train_dataloader.setdefault("persistent_workers", False)
    if validate := validation_settings(config):
        assert run.splits is not None
        assert run.splits.validation is not None
        config.val_dataloader, config.val_evaluator = run.splits.validation
        config.val_cfg = config.get("val_cfg") or {"type": "ValLoop"}
        config.train_cfg.val_interval = validate["every"]
    taught = {"teachers": run.teaching.teachers} if run.teaching else {}
    runner = build_runner(config, folder, run.device, title, **taught)
    runner.register_hook(ResumableHook(config.get("checkpoint_seconds", 60)))
    if run.splits and run.splits.trained_on is not None:
        runner.register_hook(TrainedOnHook(run.splits.trained_on))
    if validate:
        runner.register_hook(ValidationHook(validate["metric"], validate["keep_best"]))
    if hook := time_average_hook(run.job, config):
        runner.register_hook(hook)
    with config_errors():
        if run.teaching:
            dataset = DATASETS.build(config.train_dataloader.dataset)
            dataset.add_teaching(run.teaching.unlabelled, run.teaching.ids)
            runner._train_dataloader = {**runner._train_dataloader, "dataset": dataset}
            runner.register_hook(FadeTeachersHook())
        runner.train_loop  # noqa: B018
        runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    return runner
