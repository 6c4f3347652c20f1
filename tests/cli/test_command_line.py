from graphlib import TopologicalSorter

import grimp
import pytest

from ensemble_plugins.api.jobs import job_named
from ensemble_plugins.engine.config.editing import baseline_of
from ensemble_plugins.engine.config.loading import load_config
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
            "train detection/demo --data .",
            "FDDB-fold-01",
        ),
        ("train classification/demo --epochs 3", "unrecognized arguments: --epochs"),
        ("train classification/demo --device tpu", "--device cpu"),
        ("train classification/demo --seed -1", "between 0 and"),
        ("train classification/demo --cfg-options model", "KEY=VALUE"),
        ("train classification/demo --cfg-options modle.name=x", "try model"),
        ("train classification/demo --cfg-options model.name=resnet81", "resnet18"),
        ("train classification/demo --cfg-options model.ensemble.member=2", "'member'"),
        ("train classification/demo --cfg-options train_cfg.max_epoch=2", "max_epoch"),
        ("train retrieval/demo --cfg-options model.base_loss.type=Nope", "'Nope'"),
        ("train retrieval/demo --cfg-options model.loss.diversty=none", "diversty"),
        ("train detection/demo --cfg-options model.bbox_head.type=Nope", "Nope"),
        ("compare classification/demo --seeds 0", "--seeds"),
        ("train detection/demo --classes leaf", "--classes is for labelled images"),
        ("train classification/demo --cfg-options validate.evry=2", "every"),
        ("train classification/demo --cfg-options load_from=gone.pth", "no checkpoint at gone.pth"),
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
    job_named(config.job).set_baseline(config)
    assert any(
        baseline_of(config).get(key) != config.get(key) for key in ("model", "merge", "teachers")
    )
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
    assert len([*TopologicalSorter(imports).static_order()]) > 100  # which raises at a circle
