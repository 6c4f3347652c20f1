"""``export --int8``: the fastest quantisation that keeps the score on the user's images."""

import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from timm.data import create_transform
from torch import Tensor

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.data.listing import parts_of
from ensemble_plugins.app.engine.data.sampling import class_sample
from ensemble_plugins.app.engine.data.trained_on import recorded
from ensemble_plugins.app.engine.deploy.latency import file_milliseconds
from ensemble_plugins.app.engine.deploy.onnx_files import INT8_METHODS, OnnxNetwork, quantise
from ensemble_plugins.app.engine.timm_job import TimmJob
from ensemble_plugins.io.copies import are_copies
from ensemble_plugins.io.digests import file_digest
from ensemble_plugins.io.images import read_image
from ensemble_plugins.io.labels.samples import Sample
from ensemble_plugins.io.parallel import in_threads
from ensemble_plugins.io.progress import say, track
from ensemble_plugins.io.signatures import signatures_of

MOST_LOSS = 0.01
_LEAST_SPEED_UP, _IMAGES, _FEWEST = 1.1, 1000, 100


def outputs_of(path: Path, images: Tensor) -> Tensor:
    """One at a time, since a dynamic method takes its ranges from the whole batch."""
    network = OnnxNetwork(path)
    return torch.cat([network(image[None]) for image in track(images, path.stem, len(images))])


def _samples(trained: Checkpoint, data: Path) -> tuple[list[Sample], bool]:
    """Return a sample of the images, and whether they are known not to have trained the model."""
    stored = dict((trained.config.get("train_dataloader") or {}).get("dataset") or {})
    if stored.get("data_root") != str(data.resolve()):
        stored |= {"columns": None, "images": None}
    parts = parts_of(stored | {"data_root": data, "multi_label": trained.multi_label})
    samples, record = [sample for part in parts.values() for sample in part], recorded(trained)
    unseen = [sample for name in parts if name != "train" for sample in parts[name]]
    if record is not None:
        is_seen = are_copies(signatures_of([sample.path for sample in samples]), record)
        unseen = [samples[row] for row in np.flatnonzero(~is_seen)]
    samples = unseen if (is_unseen := len(unseen) >= _FEWEST) else samples
    if len(samples) < _FEWEST:
        raise ValueError(
            f"--int8 needs {_FEWEST} images to tell one point, and {data} has {len(samples)}"
        )
    return [samples[row] for row in class_sample([s.label for s in samples], _IMAGES)], is_unseen


def _try_methods(
    path: Path, images: Tensor, score: Callable[[Tensor], float], before: Mapping[str, float]
) -> dict[str, Any]:
    """Put the fastest method that holds in the place of ``path``, or say why none does."""
    faults = []
    with tempfile.TemporaryDirectory() as folder:
        files = {method: Path(folder, f"{method}.onnx") for method in INT8_METHODS}
        for method, file in files.items():
            quantise(path, file, method, images)
        times = {method: file_milliseconds(file, images) for method, file in files.items()}
        for method in sorted(times, key=times.__getitem__):
            if _LEAST_SPEED_UP * times[method] > before["milliseconds"]:
                faults.append(f"{method} takes {times[method]:g} ms")
            elif (kept := score(outputs_of(files[method], images))) >= before["score"] - MOST_LOSS:
                shutil.copyfile(files[method], path)
                return {"method": method, "milliseconds": times[method], "score": kept}
            else:
                faults.append(f"{method} scores {kept:.3f}")
    raise ValueError(
        f"no 8-bit model is faster and within a point of float32, which scores "
        f"{before['score']:.3f} in {before['milliseconds']:g} ms: {', '.join(faults)}. "
        "Nothing was written: export with --onnx"
    )


def inputs_of(job: TimmJob, trained: Checkpoint, samples: list[Sample]) -> Tensor:
    """Return the images as the exported model takes them."""
    if not (keywords := job.onnx_description(trained)[1].get("preprocessing")):
        raise ValueError(f"{trained.path} takes no images, so --int8 cannot check it")
    transform, mode = create_transform(**keywords), "L" if keywords["input_size"][0] == 1 else "RGB"

    def read(sample: Sample) -> Tensor:
        return transform(read_image(sample.path, trained.levels).convert(mode))

    return torch.stack([*in_threads(read, samples)])


def write_int8(job: TimmJob, data: Path, trained: Checkpoint, path: Path) -> dict[str, Any]:
    """Replace the float32 model at ``path``, and return what was measured."""
    samples, is_unseen = _samples(trained, data)
    exact = outputs_of(path, images := inputs_of(job, trained, samples))
    metric, score = job.scorer_of_outputs(trained, samples if is_unseen else None, exact)
    before = {"milliseconds": file_milliseconds(path, images), "score": score(exact)}
    found = _try_methods(path, images, score, before)
    say(
        f"int8 ({found['method']}): {metric} {found['score']:.3f} in {found['milliseconds']:g} ms, "
        f"where float32 has {before['score']:.3f} in {before['milliseconds']:g} ms"
    )
    facts = {"metric": metric, "images": len(images), "sha256": file_digest(path)}
    return found | facts | {"float32": before}
