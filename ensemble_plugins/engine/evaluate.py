"""Scoring trained models: one on the test set, or several on a split, alone and together."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
from mmengine import Config, DefaultScope
from mmengine.dist import all_gather_object, is_main_process
from mmengine.evaluator import Evaluator
from mmengine.runner import Runner
from torch.utils._pytree import tree_map
from torch.utils.flop_counter import FlopCounterMode

from ensemble_plugins.engine import workdir
from ensemble_plugins.engine.checkpoint import Checkpoint
from ensemble_plugins.engine.fit import config_errors
from ensemble_plugins.engine.job import Job
from ensemble_plugins.engine.merger import Merger
from ensemble_plugins.engine.runner import QuietRunner
from ensemble_plugins.io.atomic import write_json
from ensemble_plugins.io.progress import track

Answers = list[tuple[dict[str, Any], list[Any]]]
"""For each of this rank's batches, the batch without its images and the model's results."""


def facts_of(job: Job, trained: Checkpoint) -> dict[str, Any]:
    """Return what a model costs, and what its checkpoint says of how it was made."""
    network, inputs = job.deployed(trained)
    with FlopCounterMode(display=False) as counter:
        network(inputs[:1])
    facts = {
        "parameters": sum(parameter.numel() for parameter in network.parameters()),
        "flops": counter.get_total_flops(),
    }
    if "train_seconds" in trained.meta:
        facts["train_seconds"] = round(trained.meta["train_seconds"], 2)
    return facts | {
        key: trained.meta[key]
        for key in ("calibration", "merge", "validation")
        if key in trained.meta
    }


def evaluate(job: Job, runner: Runner, trained: Checkpoint, work_dir: Path) -> dict[str, Any]:
    """Run the test loop, and write ``metrics.json``."""
    trained.load_into(runner.model.module if runner.distributed else runner.model)
    runner._has_loaded = True
    metrics = dict(runner.test()) | facts_of(job, trained)
    first = runner.test_evaluator.metrics[0]
    if per_class := getattr(first, "per_class", None):
        metrics["per_class"] = per_class
    if is_main_process():
        write_json(work_dir / workdir.DETAILS, getattr(first, "details", None))
        write_json(work_dir / workdir.METRICS, metrics)  # last: it marks the run as finished
    return metrics


class Bench:
    """A config's test loader and metrics, on which any number of checkpoints can be scored."""

    def __init__(self, merger: Merger, config: Config, work_dir: Path, device: str) -> None:
        self.merger, self.device = merger, device
        self.scope = config.get("default_scope", "mmengine")
        with self._scoped(), config_errors():
            self.loader: Any = QuietRunner.build_dataloader(
                copy.deepcopy(config.test_dataloader), seed=0
            )
            metrics = copy.deepcopy(config.test_evaluator)
            self.evaluator = Evaluator(
                metrics.get("metrics", metrics) if isinstance(metrics, dict) else metrics
            )
        self.evaluator.dataset_meta = cast(Any, self.loader.dataset).metainfo
        for metric in self.evaluator.metrics:
            if metric.collect_device == "cpu":  # the ranks share the work folder, if nothing else
                metric.collect_dir = str(work_dir / "gathering")

    @contextmanager
    def _scoped(self) -> Iterator[None]:
        with DefaultScope.overwrite_default_scope(self.scope):
            yield

    @torch.no_grad()
    def answers(self, checkpoint: Checkpoint, title: str) -> Answers:
        model, answers = self.merger.model_of(checkpoint).to(self.device), []
        shown = track(self.loader, f"score {title}", len(self.loader))
        for batch in shown if is_main_process() else self.loader:
            results = model.test_step(batch)
            results = tree_map(
                lambda value: value.cpu() if hasattr(value, "cpu") else value, results
            )
            answers.append(({key: batch[key] for key in batch if key != "inputs"}, results))
        return answers

    def together(self, members: Sequence[Answers]) -> Answers:
        """Return the true ensemble's answers."""
        return [
            (batches[0][0], self.merger.combine([results for _, results in batches]))
            for batches in zip(*members, strict=True)
        ]

    def scores(self, answers: Answers) -> dict[str, float]:
        for batch, results in answers:
            self.evaluator.process(data_samples=results, data_batch=batch)
        return dict(self.evaluator.evaluate(len(self.loader.dataset)))

    def results(self, answers: Answers) -> list[Any]:
        """Return the result for each image, from all ranks."""
        parts = all_gather_object([result for _, results in answers for result in results])
        return [result for row in zip(*parts, strict=False) for result in row][
            : len(self.loader.dataset)
        ]


def headline(metrics: dict[str, Any], metric: str) -> float:
    if not isinstance(metrics.get(metric), int | float):
        numbers = [key for key, value in metrics.items() if isinstance(value, int | float)]
        raise ValueError(f"no metric {metric!r}: set `metric` to one of {numbers}")
    return metrics[metric]
