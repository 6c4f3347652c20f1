"""The arguments of every command."""

import argparse
import ast
from pathlib import Path
from typing import Any, NoReturn

from ensemble_plugins import __version__


class _Parser(argparse.ArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(allow_abbrev=False, **kwargs)  # a later flag must not break a script

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


class _Keywords(argparse.Action):
    """Reads ``KEY=VALUE`` as timm's scripts do: as a Python literal, or else as text."""

    def __call__(self, parser: Any, args: Any, words: Any, *_: Any) -> None:
        keywords = getattr(args, self.dest) or {}
        for key, equals, text in (word.partition("=") for word in words):
            if not equals:
                parser.error(f"{self.option_strings[0]} takes KEY=VALUE, got {key!r}")
            try:
                keywords[key] = ast.literal_eval(text)
            except (SyntaxError, ValueError):
                keywords[key] = text
        setattr(args, self.dest, keywords)


def _add_classes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--classes",
        choices=("top", "leaf"),
        help="in nested folders, a class is a top folder or one that holds images",
    )


def _add_multi_label(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--multi-label",
        action=argparse.BooleanOptionalAction,
        help="an image may have several labels (default: as the table or the checkpoint shows)",
    )


def _add_own_model(parser: argparse.ArgumentParser, *, labels: bool = True) -> None:
    add = parser.add_argument_group("for a state dict from your own training loop").add_argument
    add("--model", metavar="NAME", help="the timm model that it belongs to")
    add(
        "--model-kwargs",
        nargs="+",
        action=_Keywords,
        metavar="K=V",
        help="its preprocessing (img_size, mean, std, crop_pct, interpolation) and timm's keywords",
    )
    if labels:
        add("--labels", type=Path, metavar="FILE", help="its classes in order, one on each line")


def _add_table(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--columns", metavar="ROLE=HEADER,...", help="a table's path, label, split, group, camera")
    add("--images", type=Path, metavar="DIR", help="where a table's images lie, if not beside it")


def _add_config_changes(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--cfg-options", nargs="+", action="extend", default=[], metavar="K=V", help="overrides")
    _add_classes(parser)
    _add_multi_label(parser)
    _add_table(parser)


def _add_run_options(parser: argparse.ArgumentParser, *, resumes: bool = False) -> None:
    add = parser.add_argument
    config = add("config", help="a config file, or a name that `configs` lists")
    add("--data", type=Path, metavar="DIR", help="the data set")
    add("--work-dir", type=Path, metavar="DIR", help="for results (default: under work_dirs/)")
    _add_config_changes(parser)
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--overwrite", action="store_true", help="replace earlier results")
    if resumes:
        config.required = False  # in `--resume CONFIG`, argparse gives it to the flag
        existing.add_argument(
            "--resume",
            nargs="?",
            const=True,
            default=False,
            metavar="last.pth",
            help="continue a stopped run",
        )


def _add_mmdet_flags(parser: argparse.ArgumentParser) -> Any:
    add = parser.add_argument_group("as in mmdet's own script").add_argument
    add("--launcher", choices=("none", "pytorch", "slurm", "mpi"), help="torchrun needs none")
    add("--local-rank", "--local_rank", type=int, metavar="N", help="which a launcher passes")
    return add


def _add_models(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="NAME", help="the timm model to deploy, or a detector's backbone")
    add(
        "--teacher",
        action="append",
        dest="teachers",
        metavar="NAME_OR_FILE",
        help="a timm name, checkpoint or export that replaces the config's teachers; repeatable",
    )
    add("--unlabelled", type=Path, metavar="DIR", help="more images for the teachers to label")
    add("--time", metavar="30m", help="shrink the schedules so that the command takes this long")
    _add_budget(parser)


def _add_budget(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--latency", metavar="5ms", help="the most that the deployed model may take for one image")
    add(
        "--candidate",
        action="append",
        dest="candidates",
        metavar="NAME[:SIZE,...]",
        help="a timm backbone that replaces an `auto` config's list; repeatable",
    )


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="ensemble-plugins",
        description="The gain of an ensemble at the inference cost of one model.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, *, computes: bool = True) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=purpose, description=purpose)
        if computes:
            added.add_argument("--device", help="cpu, cuda, cuda:1, ... (default: a GPU if any)")
        return added

    train = command("train", "train and test a config; write final.pth and metrics.json")
    _add_run_options(train, resumes=True)
    _add_models(train)
    train.add_argument("--seed", type=int, metavar="N", help="default: the config's, or 0")
    train.add_argument("--amp", action="store_true", help="train in mixed precision")
    train.add_argument(
        "--all-data", action="store_true", help="train on every labelled image, and test nothing"
    )

    add = _add_mmdet_flags(train)
    add("--auto-scale-lr", action="store_true", help="scale the rate by all the ranks' batch")

    test = command("test", "test a checkpoint; write metrics.json")
    _add_run_options(test)
    test.add_argument("checkpoint", type=Path)
    test.add_argument("--model", metavar="NAME", help="a detector's backbone, as given to train")
    add = _add_mmdet_flags(test)
    add("--out", type=Path, metavar="FILE.pkl", help="also write the detections, as a pickle")
    add("--show", action="store_true", help="show each image's detections in a window")
    add("--show-dir", type=Path, metavar="DIR", help="draw them into DIR, in the log's folder")
    add("--wait-time", type=float, default=2, metavar="S", help="for each image of --show")
    add("--tta", action="store_true", help="fuse the detections of several views of each image")

    compare = command("compare", "train a config and its baseline; write report.html")
    _add_run_options(compare)
    _add_models(compare)
    compare.add_argument("--seeds", type=int, default=3, metavar="N", help="default: 3")
    compare.add_argument("--split", choices=("val", "test"), default="test", help="default: test")
    compare.add_argument(
        "--tune", type=int, metavar="N", help="first give each arm N trials on the validation split"
    )

    suggest = command("suggest", "time and score backbones on your images; train nothing")
    add = suggest.add_argument
    add("config", nargs="?", default="classification/auto", help="or retrieval/auto")
    add("--data", type=Path, required=True, metavar="DIR", help="the data set")
    add("--work-dir", type=Path, metavar="DIR", help="for the plot (default: under work_dirs/)")
    _add_config_changes(suggest)
    _add_budget(suggest)

    merge = command("merge", "make one model of several; write final.pth and metrics.json")
    add = merge.add_argument
    add("checkpoints", type=Path, nargs="+", metavar="CHECKPOINT")
    add("--work-dir", type=Path, required=True, metavar="DIR", help="for results")
    add("--data", type=Path, metavar="DIR", help="the data set (default: average uniformly)")
    add("--config", help="the recipe for distilling, and the model of a state dict")
    _add_own_model(merge)
    add("--method", choices=("auto", "average", "distil"), default="auto", help="default: auto")
    _add_config_changes(merge)
    add("--overwrite", action="store_true", help="replace earlier results")

    export = command("export", "write a model that runs without this package", computes=False)
    export.add_argument("checkpoint", type=Path)
    export.add_argument("out_dir", type=Path, help="a new or empty folder")
    _add_own_model(export)
    _add_multi_label(export)
    export.add_argument(
        "--no-signatures",
        dest="signatures",
        action="store_false",
        help="leave out the record of which images trained the model",
    )
    onnx = export.add_mutually_exclusive_group()
    onnx.add_argument("--onnx", action="store_true", help="also write and check model.onnx")
    onnx.add_argument(
        "--onnx-boxes", action="store_true", help="a detector's model.onnx, from image to boxes"
    )

    onnx.add_argument("--int8", action="store_true", help="model.onnx in 8 bits, checked on --data")
    export.add_argument("--data", type=Path, metavar="DIR", help="labelled images, for --int8")

    predict = command("predict", "print each image's labels, boxes or vector")
    predict.add_argument("checkpoint", type=Path, help="a checkpoint, an export or a state dict")
    predict.add_argument("images", type=Path, nargs="+", metavar="IMAGE_OR_DIR")
    predict.add_argument("--top-k", type=int, metavar="K", help="give the K best classes or boxes")
    predict.add_argument("--threshold", type=float, metavar="S", help="drop what scores below S")
    predict.add_argument("--draw", type=Path, metavar="DIR", help="a new folder for pictures")
    predict.add_argument(
        "--format", choices=("json", "csv"), default="json", help="default: lines of JSON"
    )
    _add_own_model(predict)
    _add_multi_label(predict)

    embed = command("embed", "write the vectors of a folder's images")
    embed.add_argument("checkpoint", type=Path)
    embed.add_argument("image_dir", type=Path)
    embed.add_argument("out", type=Path, help="a new .npz file, for the arrays vectors and paths")
    _add_own_model(embed, labels=False)

    index = command("index", "build a searchable gallery, or add images to one")
    add = index.add_argument
    add("checkpoint", type=Path, help="a checkpoint, an export or a state dict")
    add("image_dir", type=Path, help="a folder, a table or an image")
    add("index_dir", type=Path)
    add("--factory", help="a faiss index-factory string (default: the index's own, or exact)")
    others = index.add_mutually_exclusive_group()
    others.add_argument("--add", action="store_true", help="keep the other images (the default)")
    others.add_argument("--prune", action="store_true", help="drop the images that are not given")
    add("--replace", action="store_true", help="let folders and tables overwrite any label")
    add("--classes", choices=("top", "leaf", "none"), help="which nested folders are the labels")
    _add_table(index)
    _add_own_model(index, labels=False)

    restore = command("restore", "undo the latest prune of a gallery")
    restore.add_argument("index_dir", type=Path)

    search = command("search", "print each image's nearest neighbours as a line of JSON")
    search.add_argument("index_dir", type=Path)
    search.add_argument("images", type=Path, nargs="+", metavar="IMAGE_OR_DIR")
    search.add_argument("-k", "--k", type=int, default=5, help="neighbours (default: 5)")
    search.add_argument(
        "--threshold",
        type=lambda text: text if text == "auto" else float(text),
        metavar="S",
        help="drop what scores below S; auto is the threshold that training fitted",
    )
    search.add_argument("--per-label", type=int, metavar="N", help="at most N hits of one label")
    search.add_argument("--params", default="", help="faiss search settings, such as nprobe=32")
    search.add_argument("--draw", type=Path, metavar="DIR", help="a new folder for pictures")

    score = command("score", "score any detector's output files", computes=False)
    benchmarks = score.add_subparsers(dest="benchmark", required=True)
    fddb = benchmarks.add_parser("fddb", help="true-positive rates on FDDB")
    fddb.add_argument("--data", type=Path, required=True, metavar="DIR", help="FDDB as distributed")
    fddb.add_argument("--folds", nargs="+", default=[], metavar="N", help="default: 1 to 10")
    fddb.add_argument("detections", nargs="*", help="files, or folders of .txt files")
    wider = benchmarks.add_parser("widerface", help="average precision on WIDER FACE")
    wider.add_argument("--data", type=Path, required=True, metavar="DIR", help="the .mat files")
    wider.add_argument("predictions", type=Path, help="a folder per event, a file per image")
    boxes = benchmarks.add_parser("boxes", help="average precision, as on AFW and PASCAL Faces")
    add = boxes.add_argument
    add("--data", type=Path, required=True, metavar="PATH", help="VOC XML files, or a text file")
    add("--label", default="face", help="the class to read from XML files (default: face)")
    add(
        "--min-size", type=float, default=0, metavar="PX", help="ignore objects with a shorter side"
    )
    add("detections", type=Path, help="a file with rows of image, score, x1, y1, x2, y2")

    run = command("run", "run a host's own script with the plugins active", computes=False)
    run.add_argument("script", help="a path, or mmdet::train.py for a tool in mmdet's wheel")
    run.add_argument("arguments", nargs=argparse.REMAINDER)

    command("configs", "list the shipped configs", computes=False)
    command("doctor", "check what is installed, and say how to fix it", computes=False)
    return parser
