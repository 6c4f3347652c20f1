"""Scoring several models on the same images, alone and as a true ensemble."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from mmengine import DefaultScope
from mmengine.dist import all_gather_object, is_main_process
from mmengine.evaluator import Evaluator
from torch.utils._pytree import tree_map

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.config.errors import config_errors
from ensemble_plugins.app.engine.data.splits import Part
from ensemble_plugins.app.engine.run import Run
from ensemble_plugins.app.engine.runner.runner import QuietRunner, gather_in
from ensemble_plugins.io.progress import track

Outputs = list[tuple[dict[str, Any], list[Any]]]
"""For each of this rank's batches, the batch without its images and the model's results."""


class Scorer:
    """Each model sees the images at its own size."""

    def __init__(self, run: Run, part: Part) -> None:
        self.run, self.part = run, part
        self.settings: dict[str, Any] = {}

    def _build(self, settings: dict[str, Any]) -> None:
        scope = self.run.config.get("default_scope", "mmengine")
        with DefaultScope.overwrite_default_scope(scope), config_errors():
            self.loader: Any = QuietRunner.build_dataloader(copy.deepcopy(settings), seed=0)
            given = copy.deepcopy(self.part.evaluator)
            metrics = given.get("metrics", given) if isinstance(given, dict) else given
            self.evaluator = gather_in(self.run.work_dir, Evaluator(metrics))
        self.evaluator.dataset_meta = cast(Any, self.loader.dataset).metainfo
        self.settings = settings

    @torch.no_grad()
    def predict(self, checkpoint: Checkpoint, title: str) -> Outputs:
        if (settings := self.run.job.loader_for(checkpoint, self.part.loader)) != self.settings:
            self._build(settings)
        return self.collect(
            self.run.job.load_model(checkpoint).to(self.run.device).test_step, title
        )

    def collect(self, step: Callable[[Any], list[Any]], title: str) -> Outputs:
        """Return the results of ``step`` on each batch."""
        if not self.settings:
            self._build(self.part.loader)
        outputs = []
        shown = track(self.loader, f"score {title}", len(self.loader))
        for batch in shown if is_main_process() else self.loader:
            results = tree_map(lambda v: v.cpu() if hasattr(v, "cpu") else v, step(batch))
            outputs.append(({key: batch[key] for key in batch if key != "inputs"}, results))
        return outputs

    def combine(self, members: Sequence[Outputs]) -> Outputs:
        """Return the true ensemble's outputs."""
        return [
            (batches[0][0], self.run.job.combine([results for _, results in batches]))
            for batches in zip(*members, strict=True)
        ]

    def score(self, outputs: Outputs) -> dict[str, float]:
        for batch, results in outputs:
            self.evaluator.process(data_samples=results, data_batch=batch)
        return dict(self.evaluator.evaluate(len(self.loader.dataset)))

    def gather(self, outputs: Outputs) -> list[Any]:
        """Return the result for each image, with what its data set says of it, from all ranks."""
        own = [
            {key: values[row] for key, values in batch["data_samples"].items()} | result
            for batch, results in outputs
            for row, result in enumerate(results)
        ]
        parts = all_gather_object(own)
        results = [result for row in zip(*parts, strict=False) for result in row]
        return results[: len(self.loader.dataset)]


def validation_scorer(run: Run) -> Scorer:
    assert run.splits is not None
    assert run.splits.validation is not None
    return Scorer(run, run.splits.validation)
