"""One function for each command. Imports are local, so a command loads only what it needs."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ensemble_plugins.cli.doctor import print_diagnosis
from ensemble_plugins.cli.scripts import run_script
from ensemble_plugins.io.atomic import require_unused
from ensemble_plugins.io.shipped import describe, find_config, shipped_configs

if TYPE_CHECKING:
    from ensemble_plugins.engine.job import Job


def _job(name: str) -> "Job":
    return import_module(f"ensemble_plugins.{name}.job")


def _device(args: Namespace) -> str:
    from ensemble_plugins.engine.machine import choose_device

    return choose_device(args.device)


def _prepare(args: Namespace, suffix: str = "") -> tuple["Job", Any, Path, str]:
    """Return the job, its config with the data attached, the work directory and the device."""
    path = find_config(args.config)
    from ensemble_plugins.engine.config import load_config
    from ensemble_plugins.engine.machine import join_ranks
    from ensemble_plugins.engine.run import attach_data

    config = load_config(args.config, args.cfg_options)
    job, device = _job(config.job), _device(args)
    join_ranks(device)
    work_dir = args.work_dir or Path("work_dirs", config.job, path.stem + suffix)
    attach_data(job, config, args.data, work_dir)
    return job, config, work_dir, device


def _hosts_aside() -> AbstractContextManager[Any]:
    """Keep standard output for the result. pycocotools, for one, prints as it works."""
    return redirect_stdout(sys.stderr)


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _print_result(result: dict[str, Any], written: Path | None = None) -> None:
    if _is_first_rank():
        print(json.dumps(result, indent=2))
        if written:
            print(f"Results are in {written}", file=sys.stderr)


def _print_records(
    records: Iterable[dict[str, Any]], folder: Path | None, draw: Callable[[Any, Path], None]
) -> None:
    if folder:
        require_unused(folder)
    for number, record in enumerate(records):
        print(json.dumps(record))
        if folder:  # numbered, since images in different folders can share a name
            draw(record, folder / f"{number:05d}_{Path(record['path']).stem}.png")


def train(args: Namespace) -> None:
    job, config, work_dir, device = _prepare(args)
    from ensemble_plugins.engine import run

    config.randomness = {"seed": 0, **config.get("randomness", {})}
    if args.seed is not None:
        config.randomness.seed = args.seed
    options = {"resume": args.resume, "overwrite": args.overwrite, "amp": args.amp}
    with _hosts_aside():
        metrics = run.train(job, config, work_dir, device=device, **options)
    _print_result(metrics, work_dir)


def test(args: Namespace) -> None:
    job, config, work_dir, device = _prepare(args, "_test")
    from ensemble_plugins.engine import run
    from ensemble_plugins.engine.checkpoint import Checkpoint

    trained = Checkpoint.read(args.checkpoint)
    with _hosts_aside():
        metrics = run.run_test(
            job, config, trained, work_dir, device=device, overwrite=args.overwrite
        )
    _print_result(metrics, work_dir)


def compare(args: Namespace) -> None:
    job, config, work_dir, device = _prepare(args, f"_compare_{args.split}")
    from ensemble_plugins.engine.compare import compare
    from ensemble_plugins.engine.report import table_rows, tuning_lines

    options = {"seeds": args.seeds, "split": args.split, "overwrite": args.overwrite}
    with _hosts_aside():
        comparison = compare(job, config, work_dir, device=device, tune=args.tune, **options)
    if _is_first_rank():
        rows = table_rows(comparison)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            print("  ".join(map(str.ljust, row, widths)).rstrip())
        print(*tuning_lines(comparison), comparison["verdict"], sep="\n")
        print(f"Model: {work_dir / comparison['ensemble']['runs'][0] / 'final.pth'}")
        print(f"Report: {work_dir / 'report.html'}")


def export(args: Namespace) -> None:
    from ensemble_plugins.engine.checkpoint import Checkpoint
    from ensemble_plugins.engine.export import export

    checkpoint = Checkpoint.read(args.checkpoint)
    description = export(_job(checkpoint.job), checkpoint, args.out_dir, onnx=args.onnx)
    _print_result(description, args.out_dir)


def predict(args: Namespace) -> None:
    from ensemble_plugins.engine.checkpoint import Checkpoint
    from ensemble_plugins.engine.draw import draw_prediction
    from ensemble_plugins.io.images import expand_images

    paths, checkpoint = expand_images(args.images), Checkpoint.read(args.checkpoint)
    records = _job(checkpoint.job).predict(checkpoint, paths, _device(args))
    _print_records(records, args.draw, draw_prediction)


def embed(args: Namespace) -> None:
    from ensemble_plugins.retrieval.gallery import embed_folder

    counts = embed_folder(args.checkpoint, args.image_dir, args.out, _device(args))
    _print_result(counts, args.out)


def index(args: Namespace) -> None:
    from ensemble_plugins.retrieval.gallery import update_index

    paths = args.checkpoint, args.image_dir, args.index_dir
    _print_result(update_index(*paths, args.factory, _device(args)), args.index_dir)


def search(args: Namespace) -> None:
    from ensemble_plugins.io.images import expand_images
    from ensemble_plugins.retrieval.gallery import search_index
    from ensemble_plugins.retrieval.pictures import draw_neighbours

    paths = expand_images(args.images)
    records = search_index(args.index_dir, paths, args.k, args.params, _device(args))
    _print_records(records, args.draw, draw_neighbours)


def score(args: Namespace) -> None:
    from ensemble_plugins.scoring import score_boxes, score_fddb, score_widerface

    if args.benchmark == "boxes":
        return _print_result(score_boxes(args.data, args.detections, args.label, args.min_size))
    if args.benchmark == "widerface":
        return _print_result(score_widerface(args.data, args.predictions))
    # In `--folds 9 10 out.txt`, argparse gives the file to --folds.
    folds = [int(word) for word in args.folds if word.isdecimal()]
    detections = [word for word in args.folds if not word.isdecimal()] + args.detections
    if not detections:
        raise ValueError("name the detection files, or a folder of them")
    return _print_result(score_fddb(args.data, detections, folds or range(1, 11)))


def run(args: Namespace) -> None:
    run_script(args.script, args.arguments)


def configs(args: Namespace) -> None:
    for name, path in shipped_configs().items():
        print(f"{name:40} {describe(path)}")


def doctor(args: Namespace) -> int:
    return print_diagnosis()
