"""A run's folder: what it holds, and when it may be written again."""

import json
import mmap
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import Timeout
from mmengine import Config
from mmengine.dist import barrier, is_main_process

from ensemble_plugins import __version__
from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.io.locks import folder_lock
from ensemble_plugins.io.resized import keeping_copies
from ensemble_plugins.io.weights import write_weights

LAST, FINAL, START = "last.pth", "final.pth", "start.pth"
METRICS, DETAILS, SETTINGS = "metrics.json", "details.json", "settings.json"
STAGES = "stages"
"""Holds a folder for each run of a merge."""
BUDGET, CEILING, CHOICE = "budget.json", "ceiling.json", "choice.json"
BACKBONE = "backbone.json"
COMPARISON, REPORT = "comparison.json", "report.html"

_VERSIONED = rb'"format_version": \d'
_RUN_NAME = rb"\nexperiment_name = '[0-9a-f]{8}'\r?\n"  # in the config that a Runner copies
# By name or by suffix: all that such a file holds, whichever release wrote it.
_SIGNATURES = {
    SETTINGS: (rb'"train_dataloader": ', rb'"job": '),
    METRICS: (rb'\n  "parameters": \w+,\r?\n  "flops": ',),
    BACKBONE: (_VERSIONED, rb'"asked": ', rb'"candidates": '),
    BUDGET: (_VERSIONED, rb'"max_seconds": ', rb'"share": '),
    CEILING: (_VERSIONED, rb'"stamps": '),
    CHOICE: (_VERSIONED, rb'"settings": ', rb'"trials": '),
    COMPARISON: (_VERSIONED, rb'"ensemble": ', rb'"verdict": '),
    REPORT: (rb'<meta name="generator" content="ensemble-plugins">',),
    ".pth": (rb"ensemble_plugins_version",),
    ".py": (_RUN_NAME,),
    ".log": (_RUN_NAME,),
}


def is_ours(path: Path) -> bool:
    """Whether a run wrote this file. ``details.json`` has no signature, and goes with its run."""
    if not path.is_file() or not path.stat().st_size:
        return False
    if path.name == DETAILS:
        return any(is_ours(path.with_name(name)) for name in (SETTINGS, METRICS))
    patterns = _SIGNATURES.get(path.name) or _SIGNATURES.get(path.suffix)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return patterns is not None and all(re.search(each, content) for each in patterns)


def refuse_foreign(*paths: Path) -> None:
    """Refuse to go on where a file that is about to be written is already there, and not ours."""
    for path in paths:
        if path.exists() and not is_ours(path):
            raise FileExistsError(
                f"{path} is not a run's, and would be lost: move it, or pass another --work-dir"
            )


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}): remove it, and pass --overwrite") from None


def read_details(work_dir: Path) -> Any:
    return read_json(work_dir / DETAILS) if (work_dir / DETAILS).exists() else None


def log_folders(work_dir: Path) -> list[Path]:
    """Return the Runner's folders, one for each start, oldest first."""
    return sorted(work_dir.glob("[0-9]" * 8 + "_" + "[0-9]" * 6))


@contextmanager
def locked(work_dir: Path) -> Iterator[None]:
    """Keep other runs out of the folder. The lock ends with the process, however that ends."""
    with ExitStack() as stack:
        if is_main_process():
            work_dir.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(folder_lock(work_dir, timeout=0))
            except Timeout:
                raise FileExistsError(
                    f"another run is using {work_dir}: wait for it, or pass another --work-dir"
                ) from None
        barrier()
        with keeping_copies(work_dir):
            yield


def name_of_dump(config: Config, work_dir: Path) -> str | None:
    """Return the config's file name, unless the Runner's copy would replace a user's file."""
    if config.filename is None:
        return None
    dump = work_dir / Path(config.filename).name
    if dump.exists():
        is_source = Path(config.filename).exists() and dump.samefile(config.filename)
        if is_source or not is_ours(dump):
            return None
    return config.filename


def _with_stages(work_dir: Path) -> list[Path]:
    return [work_dir, *work_dir.glob(f"{STAGES}/*/")]


def has_results(work_dir: Path) -> bool:
    folders = _with_stages(work_dir)
    return any((folder / name).exists() for folder in folders for name in (LAST, FINAL, METRICS))


def _named_results(work_dir: Path) -> list[Path]:
    _, *stages = folders = _with_stages(work_dir)
    paths = [work_dir / name for name in (METRICS, DETAILS, SETTINGS, CEILING)]
    paths += [folder / name for folder in folders for name in (FINAL, LAST)]
    return paths + [stage / START for stage in stages]


def refuse_foreign_files(work_dir: Path) -> None:
    """Refuse a folder in which a file of the user's has a name that a training writes."""
    refuse_foreign(work_dir / REPORT, *_named_results(work_dir))


def refuse_to_lose(path: Path, work_dir: Path) -> None:
    """Refuse an input that a new run in ``work_dir`` would remove or replace."""
    if any(path.resolve().is_relative_to(work_dir.resolve() / n) for n in (FINAL, LAST, STAGES)):
        raise FileExistsError(f"a run in {work_dir} would lose {path}: pass another --work-dir")


def refuse_results(work_dir: Path, *, resumable: bool = False) -> None:
    held = "a run: --resume it, or" if resumable else "results:"
    raise FileExistsError(
        f"{work_dir} already holds {held} pass --overwrite, or another --work-dir"
    )


def _logs(folder: Path) -> list[Path]:
    """Return what a Runner of ours wrote into one of its folders."""
    name = folder.name
    if not is_ours(folder / f"{name}.log"):
        return []
    curves = [f"vis_data/{file}" for file in ("config.py", "scalars.json", f"{name}.json")]
    patterns = f"{name}.log", f"{name}.json", *curves, "vis_data/events.out.tfevents.*"
    return [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]


def _move_results(source: Path, target: Path) -> None:
    """Move what runs wrote into the folder, and nothing else."""
    logs = [log for run in _with_stages(source) for each in log_folders(run) for log in _logs(each)]
    for path in [*filter(is_ours, _named_results(source)), *logs]:
        _move(path, source, target)


def _move(path: Path, source: Path, target: Path) -> None:
    name = path.relative_to(source)
    (target / name).parent.mkdir(parents=True, exist_ok=True)
    path.replace(target / name)
    with suppress(OSError):  # a folder that holds more stays
        for parent in name.parents[:-1]:
            (source / parent).rmdir()


@contextmanager
def replacing_results(work_dir: Path, *, resumable: bool) -> Iterator[None]:
    """Set the folder's results aside. They return if the block fails with nothing to resume."""
    barrier()
    if not is_main_process():
        barrier()
        yield
        return
    aside = Path(tempfile.mkdtemp(prefix=".replaced-", dir=work_dir))
    _move_results(work_dir, aside / "old")
    barrier()
    try:
        yield
    except BaseException:
        if not (resumable and has_results(work_dir)):
            _move_results(work_dir, aside / "failed")
            _move_results(aside / "old", work_dir)
        shutil.rmtree(aside)
        raise
    shutil.rmtree(aside)


def remove(*paths: Path) -> None:
    """Delete those of these files that a run wrote. Every rank must call this."""
    barrier()
    if is_main_process():
        for path in filter(is_ours, paths):
            path.unlink()


def drop_weights(work_dir: Path) -> None:
    """Remove the models of a finished trial, of which only the score is needed again."""
    remove(*(folder / FINAL for folder in _with_stages(work_dir)))


def save(checkpoint: Checkpoint, path: Path) -> Checkpoint:
    """Write a checkpoint that every rank holds in memory."""
    checkpoint = checkpoint.with_meta(ensemble_plugins_version=__version__)
    barrier()  # no rank is still reading what this replaces
    if is_main_process():
        write_weights(path, checkpoint.content)
    barrier()
    return Checkpoint(path, checkpoint.content)
