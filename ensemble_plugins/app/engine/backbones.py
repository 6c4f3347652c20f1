"""``model.name="auto"``: the best backbone and input size within ``max_latency``."""

import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from mmengine import Config
from mmengine.dist import barrier, is_main_process
from mmengine.registry import DATASETS

from ensemble_plugins.app.engine.config.editing import DELETE, overridden
from ensemble_plugins.app.engine.config.errors import config_errors
from ensemble_plugins.app.engine.data.sampling import class_sample
from ensemble_plugins.app.engine.data.splits import tested_on_validation, why_no_validation
from ensemble_plugins.app.engine.deploy import latency, onnx_files
from ensemble_plugins.app.engine.deploy.int8 import MOST_LOSS, outputs_of
from ensemble_plugins.app.engine.pipeline import prepare
from ensemble_plugins.app.engine.reports.candidates import candidate_lines
from ensemble_plugins.app.engine.run import Run
from ensemble_plugins.app.engine.runner.networks import create_network
from ensemble_plugins.app.engine.runner.precision import training_precision
from ensemble_plugins.app.engine.teaching.fitting import PlainImages
from ensemble_plugins.app.engine.timm_job import timm_job
from ensemble_plugins.app.engine.workdir import files
from ensemble_plugins.core.ranks import from_all_ranks
from ensemble_plugins.core.sizes import Size, height_and_width
from ensemble_plugins.io.atomic import to_json, write_json
from ensemble_plugins.io.progress import say
from ensemble_plugins.teachers.frozen import Teachers
from ensemble_plugins.teachers.loading import module_teacher, say_origin
from ensemble_plugins.teachers.passing import pass_images

AUTO, FORMAT_VERSION = "auto", 1
_USUAL = "resnet18.a1_in1k", 224
_SIZES, _IMAGES = (96, 128, 160, 224), 1000
Row = dict[str, Any]


def _given_size(config: Config) -> Size | None:
    sizes = (config[f"{part}_dataloader"].dataset.get("size") for part in ("test", "train"))
    return next((size for size in sizes if size != AUTO), None)


def _with_row(config: Config, name: str, size: Size) -> Config:
    config = overridden(
        config, {"model": {"name": name}, "candidates": DELETE, "max_latency": DELETE}
    )
    for dataset in config.train_dataloader.dataset, config.test_dataloader.dataset:
        if dataset.get("size") == AUTO:
            dataset.size = size
    return config


def _candidates(config: Config) -> list[Row]:
    listed, name, size = config.get("candidates") or [], config.model.name, _given_size(config)
    if not all(isinstance(each, Mapping) and "name" in each for each in listed):
        raise ValueError("candidates must be a list like [dict(name='resnet18', sizes=[128, 160])]")
    if name != AUTO:
        listed = [each for each in listed if each["name"] == name] or [{"name": name}]
    return [
        {**each, "sizes": [size] if size else sorted(each.get("sizes", _SIZES))} for each in listed
    ]


def _time(run: Run, name: str, size: Size, int8: str | None = None) -> float:
    """Untrained weights take as long, so nothing is downloaded for this."""
    network = create_network(name, False, image_size=size, num_classes=0).eval()
    images = torch.randn(2, 3, *height_and_width(size))
    return from_all_ranks(latency.milliseconds(network, images, run.device, int8))[0]


def _timed_rows(run: Run, candidate: Row, budget: float) -> Iterator[Row]:
    """Yield a row for each size, up to the first that is too slow."""
    for size in candidate["sizes"]:
        taken, int8 = _time(run, candidate["name"], size), None
        if taken > budget and run.device == "cpu" and (int8 := candidate.get("int8")):
            taken = _time(run, candidate["name"], size, int8)
        yield {"name": candidate["name"], "size": size, "milliseconds": taken, "int8": int8}
        if taken > budget:
            return


class _Judge:
    """Scores frozen backbones on a sample of the run's training images."""

    def __init__(self, run: Run) -> None:
        config = _with_row(run.config, _USUAL[0], _given_size(run.config) or _USUAL[1])
        self.run = prepare(replace(run, config=config, resume=False))
        self.job = timm_job(run.job, "choosing a backbone")
        config = self.run.config
        if not (config.get("all_data") or why_no_validation(config)):
            config = tested_on_validation(config)  # a comparison may be scored on those images
        dataset = DATASETS.build(config.train_dataloader.dataset)
        first = {path: row for row, path in reversed([*enumerate(dataset.image_paths())])}
        paths = sorted(first)  # without the views of a photo
        names = (dataset.samples[first[p]].label * (not dataset.multi_label) for p in paths)
        self.paths = [paths[row] for row in class_sample(names, _IMAGES)]
        self.labels = torch.tensor([dataset.labels[first[path]] for path in self.paths])

    def _frozen(self, row: Row) -> tuple[Teachers, PlainImages]:
        say_origin("candidate", row["name"])
        network = create_network(row["name"], True, image_size=row["size"], num_classes=0)
        frozen = Teachers(module_teacher(network, row["name"], row["size"]), network.pretrained_cfg)
        return frozen, PlainImages(self.run, frozen, self.paths)

    def score(self, row: Row) -> Row:
        (frozen, images), device = self._frozen(row), torch.device(self.run.device)
        with training_precision(self.run.config, self.run.device):
            passed = pass_images(
                [(frozen.teachers[0], False)], images, frozen.normalisation, device
            )
        self.metric, score = self.job.frozen_score(passed.vectors[0], self.labels)
        return row | {"score": score}

    def score_in_int8(self, row: Row) -> float:
        frozen, images = self._frozen(row)
        pixels = torch.stack(images.__getitems__([*range(len(images))])).contiguous()
        with tempfile.TemporaryDirectory() as folder:
            exact, small = Path(folder, "float32.onnx"), Path(folder, "int8.onnx")
            onnx_files.write_onnx(frozen.teachers[0].network, pixels[:2], exact)
            onnx_files.quantise(exact, small, row["int8"], pixels)
            return self.job.frozen_score(outputs_of(small, pixels), self.labels)[1]


def _budget(run: Run) -> float:
    given = run.config.get("max_latency")
    return _time(run, *_USUAL) if given is None else latency.parse_latency(given)


def _too_slow(rows: list[Row], budget: float) -> ValueError:
    fastest = min(rows, key=lambda row: row["milliseconds"])
    return ValueError(
        f"no model answers in {budget:g} ms: the fastest is {fastest['name']} at "
        f"{fastest['size']} px, with {fastest['milliseconds']:g} ms. Allow more, or give a smaller "
        "size or model"
    )


def rank_backbones(run: Run) -> dict[str, Any]:
    """Return every candidate's time, the scores of those that fit, and the ``choice``."""
    rows: list[Row] = []
    started = time.monotonic()
    with config_errors(), torch.random.fork_rng([]):
        judge, budget, skipped = _Judge(run), _budget(run), {}
        for candidate in _candidates(run.config):
            try:
                for row in _timed_rows(run, candidate, budget):
                    rows.append(judge.score(row) if row["milliseconds"] <= budget else row)
            except (AssertionError, RuntimeError, ValueError) as error:  # also of a size
                skipped[candidate["name"]] = reason = str(error).strip().partition("\n")[0]
                say(f"candidate {candidate['name']} is passed over: {reason}")
        # Of equals, the last listed. One that needs 8 bits must keep its score in them.
        scored = sorted((row for row in rows if "score" in row), key=lambda row: row["score"])
        for row in reversed(scored):
            if row["int8"]:
                row["int8_score"] = from_all_ranks(judge.score_in_int8(row))[0]
            if row.get("int8_score", 1) >= row["score"] - MOST_LOSS:
                facts = {"budget": budget, "timed_as": latency.timed_as(run.device)}
                facts |= {"metric": judge.metric, "images": len(judge.paths), "skipped": skipped}
                facts["seconds"] = round(time.monotonic() - started, 1)
                return {**facts, "candidates": rows, "choice": row}
            say(f"candidate {row['name']} at {row['size']} px loses over a point in 8 bits")
    if not skipped and (slow := [row for row in rows if "score" not in row]):
        raise _too_slow(slow, budget)
    raise ValueError(f"no candidate within {budget:g} ms could be used: see why above")


def with_backbone(run: Run) -> Run:
    """Return the run with a backbone and a size. One that resumes keeps those that it chose."""
    config, path = run.config, run.work_dir / files.BACKBONE
    name, size = config.model.get("name"), _given_size(config)
    if name is None or (name != AUTO and size):  # nothing is left to choose
        is_begun = run.resume and files.has_results(run.work_dir)
        if config.get("max_latency") is not None and not is_begun:
            with config_errors():
                rows = [*_timed_rows(run, {"name": name, "sizes": [size]}, budget := _budget(run))]
            if rows[0]["milliseconds"] > budget:
                raise _too_slow(rows, budget)
        return replace(run, config=_with_row(config, name, size)) if name and size else run
    asked = to_json([name, size, config.get("max_latency"), _candidates(config)])
    with files.locked(run.work_dir):
        files.refuse_foreign(path)
        if files.has_results(run.work_dir) and not (run.resume or run.overwrite):
            files.refuse_results(run.work_dir, resumable=True)
        stored = files.read_json(path) if path.exists() else {}
        barrier()
        if stored.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise ValueError(f"{path} has a later format version: upgrade ensemble-plugins")
        # The run that --overwrite was to replace is still here if the new one was refused.
        choices = {each["asked"]: each for each in (*stored.pop("earlier", ()), stored) if each}
        resumes = run.resume and not run.overwrite
        if not (found := choices.pop(asked, None)) or not resumes:
            if resumes and choices and any(run.work_dir.rglob(files.SETTINGS)):
                raise FileExistsError(
                    f"the run in {run.work_dir} differs in its latency, candidates, model or size: "
                    "pass --overwrite, or another --work-dir"
                )
            found = {"format_version": FORMAT_VERSION, "asked": asked, **rank_backbones(run)}
        if is_main_process():
            write_json(path, {**found, "earlier": [*choices.values()]})
    say(candidate_lines(found))
    return replace(run, config=_with_row(config, found["choice"]["name"], found["choice"]["size"]))
