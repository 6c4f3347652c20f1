"""Time each kind of work beside its peer, and print the table of docs/speed.md."""

import argparse
import os
import warnings
from pathlib import Path

import deployed
import feeding
import search
import service
import torch
import training
from timing import Bench

from ensemble_plugins.app.engine.runner.devices import choose_device
from ensemble_plugins.cli.allocator import keep_freed_memory

PARTS = {
    "exports": deployed.exports,
    "steps": training.steps,
    "loaders": feeding.loaders,
    "train": feeding.whole_runs,
    "losses": training.losses,
    "metrics": lambda bench: search.rows(bench, 60_502, 0),
    "gallery": lambda bench: search.rows(bench, 10_000, 600_000),
    "service": service.rows,
    "updates": service.updates,
    "faces": deployed.faces,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, help="default: all whose files are given")
    add("--device", help="default: a GPU if any")
    add("--seconds", type=float, default=30, help="the least time to spend on each contender")
    add("--rounds", type=int, default=3, help="the least number of rounds")
    add(
        "--clock",
        choices=("wall", "processor"),
        default="wall",
        help="processor time suits a busy machine, with one thread and --workers 0",
    )
    add("--workers", type=int, default=2, help="for loaders and train: each loader's workers")
    add("--timm-script", type=Path, help="for train: timm's train.py")
    add("--size", type=int, default=224, help="for train: the images' side")
    add("--epochs", type=int, default=20, help="for train: epochs of 20 steps")
    add("--small", action="store_true", help="shrink all work, to check that it runs")
    add("--fddb", type=Path, help="for faces: FDDB as distributed")
    add("--yunet", type=Path, help="for faces: yunet_s_640_640.onnx, of libfacedetection.train")
    add("--detectors", type=Path, nargs="+", help="for faces: the final.pth of runs on FDDB")
    args = parser.parse_args()
    needs = {"faces": ("--fddb", "--yunet", "--detectors"), "train": ("--timm-script",)}
    given = {
        part: [vars(args)[flag[2:].replace("-", "_")] for flag in flags]
        for part, flags in needs.items()
    }
    parts = args.only or [part for part in PARTS if any(given.get(part, [True]))]
    for part in needs.keys() & parts:
        if not all(given[part]):
            parser.error(f"{part} needs {', '.join(needs[part])}")
    args.device = choose_device(args.device)
    if args.device == "cpu":
        keep_freed_memory()
    warnings.simplefilter("ignore")
    os.environ["KINETO_LOG_LEVEL"] = "6"  # the profiler announces each start
    print(f"On {args.device}, with {torch.get_num_threads()} threads, in {args.clock} time.\n")
    print("| Work | Ours | Peer | Ratio | Peak memory | Note |\n|---|---|---|---|---|---|")
    for part in parts:
        torch.manual_seed(0)
        for row in PARTS[part](Bench(**vars(args))):
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
