import ast
from graphlib import TopologicalSorter
from importlib import import_module
from pathlib import Path

import grimp
import pytest

import ensemble_plugins
from ensemble_plugins.app.engine.config.editing import baseline_of
from ensemble_plugins.app.engine.config.loading import load_config
from ensemble_plugins.app.engine.data import listing
from ensemble_plugins.app.jobs.detection.fine_tuning import set_baseline
from ensemble_plugins.io.labels import cutting
from ensemble_plugins.io.shipped import shipped_configs

HOSTS = {"timm", "pytorch_metric_learning", "faiss", "mmengine", "mmcv", "mmdet"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train classification/nothing", "`ensemble-plugins configs`"),
        ("train classification/quick_cifar", "pass --data"),
        ("train classification/quick_cifar --data nowhere", "no data at nowhere"),
        ("train classification/quick_cifar --data .", "no labelled images"),
        ("train retrieval/bier_resnet18 --data .", "no labelled images"),
        (
            "train detection/grid_demo --data .",
            "FDDB-fold-01",
        ),
        ("train classification/demo --epochs 3", "unrecognized arguments: --epochs"),
        ("train classification/demo --device tpu", "--device cpu"),
        ("train classification/demo --seed -1", "between 0 and"),
        ("train classification/split_head_demo --cfg-options model", "KEY=VALUE"),
        ("train classification/split_head_demo --cfg-options modle.name=x", "try model"),
        ("train classification/split_head_demo --cfg-options model.name=resnet81", "resnet18"),
        ("train classification/split_head_demo --cfg-options model.ensemble.member=2", "'member'"),
        ("train classification/split_head_demo --cfg-options train_cfg.max_epoch=2", "max_epoch"),
        ("train retrieval/bier_demo --cfg-options model.base_loss.type=Nope", "'Nope'"),
        ("train retrieval/bier_demo --cfg-options model.loss.diversty=none", "diversty"),
        ("train detection/grid_demo --cfg-options model.bbox_head.type=Nope", "Nope"),
        ("compare classification/demo --seeds 0", "--seeds"),
        ("train detection/grid_demo --classes leaf", "--classes is for labelled images"),
        ("train classification/split_head_demo --cfg-options validate.evry=2", "every"),
        (
            "train classification/split_head_demo --cfg-options load_from=gone.pth",
            "no checkpoint at gone.pth",
        ),
        ("predict . a.jpg", "no export.json"),
        ("export nothing.pth out", "no checkpoint at"),
        ("run nothing.py", "no script at"),
    ],
)
def test_bad_input_gives_one_message_with_the_fix(cli, arguments, message):
    assert message in cli.error(*arguments.split())


@pytest.mark.parametrize(
    ("job", "missing", "fix"),
    [
        ("classification", "mmengine", ".[cli]"),
        ("retrieval", "faiss", "faiss-cpu"),
        ("detection", "mmdet", ".[mmdet]"),
    ],
)
def test_a_missing_extra_is_named_before_any_training(python, tmp_path, job, missing, fix):
    code = f"from ensemble_plugins.cli import main; sys.exit(main(['train', '{job}/demo']))"
    (message,) = python(code, without=[missing], status=1, cwd=tmp_path).stderr.splitlines()
    assert fix in message


@pytest.mark.parametrize(
    ("module", "needs"),
    [
        ("cli", set()),
        ("scoring", set()),
        ("classification", {"timm"}),
        ("retrieval", {"pytorch_metric_learning"}),
        ("detection", {"mmdet", "mmcv", "mmengine"}),
    ],
)
def test_a_user_of_one_host_needs_no_other(python, module, needs):
    code = f"from ensemble_plugins.{module} import *; print('imported')"
    assert python(code, without=sorted(HOSTS - needs)).stdout == "imported\n"


@pytest.mark.parametrize("name", shipped_configs())
def test_each_shipped_config_is_listed_and_differs_from_its_baseline(cli, name):
    config = load_config(name)
    if config.job == "detection":
        set_baseline(config)
    by_optimiser = name in ("detection/gfl", "detection/demo")
    keys = ("optim_wrapper",) if by_optimiser else ("model", "merge", "teachers")
    assert any(baseline_of(config).get(key) != config.get(key) for key in keys)
    assert name in cli("configs")


def test_doctor_lists_every_host(cli):
    states = {
        line.split()[1]: line.split()[0] for line in cli("doctor").splitlines() if line[0] != " "
    }
    assert {states[host] for host in HOSTS} == {"ok"}


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph(
        "ensemble_plugins", exclude_type_checking_imports=True, cache_dir=None
    )
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    imports["ensemble_plugins"] = imports["ensemble_plugins.retrieval"] = set()  # which load lazily
    assert len([*TopologicalSorter(imports).static_order()]) > 100  # which raises at a circle


def test_the_application_takes_only_what_a_plugin_offers():
    plugins = tuple(
        f"ensemble_plugins.{job}" for job in ("classification", "retrieval", "detection")
    )
    sources = Path(ensemble_plugins.__file__).with_name("app").rglob("*.py")
    nodes = (node for path in sources for node in ast.walk(ast.parse(path.read_bytes())))
    taken = [n for n in nodes if isinstance(n, ast.ImportFrom) and n.module.startswith(plugins)]
    assert len(taken) > 20
    for node in taken:
        assert {each.name for each in node.names} <= set(import_module(node.module).__all__)


def test_a_config_inherits_one_of_ours_by_name(cli):
    Path("mine.py").write_text('_base_ = "ensemble_plugins::classification/demo.py"\namp = True\n')
    assert (
        load_config("mine.py").to_dict()
        == load_config("classification/demo", ["amp=True"]).to_dict()
    )
    Path("mine.py").write_text('_base_ = "ensemble_plugins::classification/none.py"')
    assert "no config" in cli.error("train", "mine.py")


def test_a_run_lists_and_cuts_its_data_once(tiny, monkeypatch):
    calls = []
    for module, name in ((listing, "read_parts"), (cutting, "cut_images")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, _f=real, **k: calls.append(_f) or _f(*a, **k))
    tiny(options={"calibrate": True, "ema": True})
    assert [call.__name__ for call in calls] == ["read_parts", "cut_images", "cut_images"]
