"""One function for each command. Imports are local, so a command loads only what it needs."""

import io
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, redirect_stdout
from pathlib import Path
from typing import Any

from ensemble_plugins.app.api import runs
from ensemble_plugins.cli.allocator import keep_freed_memory
from ensemble_plugins.cli.doctor import print_diagnosis
from ensemble_plugins.cli.scripts import run_script
from ensemble_plugins.io.atomic import require_unused, to_json
from ensemble_plugins.io.progress import as_table
from ensemble_plugins.io.shipped import describe, find_config, shipped_configs


def _device(args: Namespace) -> str:
    from ensemble_plugins.app.engine.runner.devices import choose_device

    device = choose_device(args.device)
    if device == "cpu":
        keep_freed_memory()
    return device


def _keywords(args: Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if name != "command"}


def _call(function: Callable[..., Any], args: Namespace) -> Any:
    """Call a function of the ``api`` package, with each flag as a keyword."""
    if args.config:
        find_config(args.config)  # a mistyped name need not wait for torch
    with _hosts_aside():
        return function(**_keywords(args) | {"device": _device(args)})


def _flags(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names}


def _hosts_aside() -> AbstractContextManager[Any]:
    """Keep standard output for the result. pycocotools, for one, prints as it works."""
    return redirect_stdout(sys.stderr)


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _print_result(result: dict[str, Any], written: Path | None = None) -> None:
    if _is_first_rank():
        print(to_json(result, indent=2))
        if written:
            print(f"Results are in {written}", file=sys.stderr)


def _print_lines(records: Iterable[dict[str, Any]]) -> None:
    for record in records:
        print(to_json(record))


def _drawn(
    records: Iterable[dict[str, Any]], folder: Path | None, draw: Callable[[Any, Path], None]
) -> Iterator[dict[str, Any]]:
    if folder:
        require_unused(folder)
    for number, record in enumerate(records):
        yield record
        if (
            folder and "error" not in record
        ):  # numbered, since images in different folders can share a name
            draw(record, folder / f"{number:05d}_{Path(record['path']).stem}.png")


def _failing_last(records: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield every record, and only then fail if some image could not be read."""
    errors = []
    for record in records:
        errors += [record["error"]] if "error" in record else []
        yield record
    if errors:
        more = f". {len(errors) - 1:,} more failed too: see each record's error" * (len(errors) > 1)
        raise ValueError(errors[0] + more)


def _launch(args: Namespace) -> None:
    """Take mmdet's two flags for a launcher out of ``args``, and join the ranks that it started."""
    launcher, rank = vars(args).pop("launcher"), vars(args).pop("local_rank")
    if rank is not None:
        os.environ.setdefault("LOCAL_RANK", str(rank))
    if launcher in ("slurm", "mpi"):  # torchrun's ranks are joined in any case
        from mmengine.dist import init_dist

        try:
            init_dist(launcher)
        except KeyError as error:
            raise ValueError(f"--launcher {launcher} needs the variable {error}") from None


def train(args: Namespace) -> None:
    if args.config is None:
        if not isinstance(args.resume, str):
            raise ValueError("name a config: a file, or one that `ensemble-plugins configs` lists")
        args.config, args.resume = args.resume, True
    _launch(args)
    _print_result(metrics := _call(runs.train, args), metrics.work_dir)


def test(args: Namespace) -> None:
    _launch(args)
    _print_result(metrics := _call(runs.test, args), metrics.work_dir)


def compare(args: Namespace) -> None:
    comparison = _call(runs.compare, args)
    from ensemble_plugins.app.engine.reports.comparison import (
        ceiling_lines,
        latency_lines,
        table_rows,
        tuning_lines,
    )

    work_dir = comparison.work_dir
    if _is_first_rank():
        print(as_table(table_rows(comparison)))
        print(
            *latency_lines(comparison),
            *tuning_lines(comparison),
            *ceiling_lines(comparison),
            comparison["verdict"],
            sep="\n",
        )
        print(f"Model: {work_dir / comparison['ensemble']['runs'][0] / 'final.pth'}")
        print(f"Report: {work_dir / 'report.html'}")


def suggest(args: Namespace) -> None:
    found = _call(runs.suggest, args)
    from ensemble_plugins.app.engine.reports.candidates import candidate_lines

    if _is_first_rank():
        print(candidate_lines(found), f"Plot: {found.work_dir / 'candidates.png'}", sep="\n")


def merge(args: Namespace) -> None:
    from ensemble_plugins.app.api.merge import merge

    _print_result(metrics := _call(merge, args), metrics.work_dir)


def export(args: Namespace) -> None:
    from ensemble_plugins.app.api import models

    with _hosts_aside():
        description = models.export(**_keywords(args))
    _print_result(description, args.out_dir)


def predict(args: Namespace) -> None:
    from ensemble_plugins.app.api.models import load
    from ensemble_plugins.app.engine.deploy.pictures import draw_prediction
    from ensemble_plugins.app.engine.deploy.tables import write_csv

    with _hosts_aside():
        options = _flags(args, "model", "labels", "multi_label", "model_kwargs")
        model = load(args.checkpoint, device=_device(args), **options)
    if args.draw and model.job == "retrieval":
        raise ValueError(f"{args.checkpoint} gives vectors: draw its neighbours with `search`")
    options = _flags(args, "top_k", "threshold")
    records = model.stream(args.images, **options, keep_going=True, progress=True)
    records = _drawn(_failing_last(records), args.draw, draw_prediction)
    if args.format == "csv":
        if isinstance(sys.stdout, io.TextIOWrapper):  # a locale may lack the labels' letters
            sys.stdout.reconfigure(encoding="utf-8")
        write_csv(records, sys.stdout, args.top_k)
    else:
        _print_lines(records)


def embed(args: Namespace) -> None:
    from ensemble_plugins.app.api.galleries import embed_folder

    options = _flags(args, "model", "model_kwargs")
    counts = embed_folder(args.checkpoint, args.image_dir, args.out, _device(args), **options)
    _print_result(counts, args.out)


def index(args: Namespace) -> None:
    from ensemble_plugins.app.api.galleries import update_index

    paths = args.checkpoint, args.image_dir, args.index_dir
    options = _flags(args, "prune", "replace", "classes", "columns", "images")
    options |= _flags(args, "model", "model_kwargs")
    counts = update_index(*paths, args.factory, _device(args), **options)
    _print_result(counts, args.index_dir)


def restore(args: Namespace) -> None:
    from ensemble_plugins.app.gallery.restore import restore_index

    _print_result(restore_index(args.index_dir, _device(args)), args.index_dir)


def search(args: Namespace) -> None:
    from ensemble_plugins.app.gallery.gallery import Gallery
    from ensemble_plugins.app.jobs.retrieval.pictures import draw_neighbours
    from ensemble_plugins.io.images import expand_images, unreadable

    paths = expand_images(args.images, skipped := list[str]())
    for line in skipped:
        warnings.warn(f"skipped {line}", stacklevel=1)
    gallery = Gallery(args.index_dir, device=_device(args), params=args.params)
    wanted = args.k, args.threshold, args.per_label
    try:
        records = gallery.search(paths, *wanted, progress=True)
    except (OSError, ValueError):  # reading every image first would slow the usual case
        if not (errors := unreadable(paths)):
            raise
        found = iter(gallery.search([p for p in paths if p not in errors], *wanted, progress=True))
        records = [
            {"path": str(p), "error": errors[p]} if p in errors else next(found) for p in paths
        ]
    _print_lines(_drawn(_failing_last(records), args.draw, draw_neighbours))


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
