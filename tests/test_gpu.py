"""Each job on a CUDA device, against the same work on the CPU."""

import copy
import json
from pathlib import Path

import pytest
import timm
import torch

from ensemble_plugins.classification import EnsembleTask
from ensemble_plugins.classification.ensemble.settings import DEFAULT_DIVERSITY_WEIGHTS, OBJECTIVES
from ensemble_plugins.retrieval import BIEREmbedder, BIERLoss, evaluate

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
precisions = pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 2e-3), (torch.float16, 0.02), (torch.bfloat16, 0.05)]
)
LABELS = torch.arange(16) % 4


def check_against_cpu(module, loss_of, inputs, dtype, tolerance):
    expected = loss_of(module, inputs, LABELS)
    module = copy.deepcopy(module).cuda()
    with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
        actual = loss_of(module, inputs.cuda(), LABELS.cuda())
    actual.backward()
    torch.testing.assert_close(actual.cpu(), expected, rtol=tolerance, atol=0)
    assert all(parameter.grad.isfinite().all() for parameter in module.parameters())


def classifier_loss(model, images, labels):
    return EnsembleTask(model)(images, labels)["loss"]


@precisions
@pytest.mark.parametrize(
    "settings",
    [{"diversity": name, "diversity_layers": "layer3"} for name in DEFAULT_DIVERSITY_WEIGHTS]
    + [{"objective": name, "branch_after": "layer2"} for name in OBJECTIVES],
    ids=str,
)
def test_a_classifiers_loss_is_the_cpus(settings, dtype, tolerance):
    model = timm.create_model("ensemble_test_resnet", num_classes=4, **settings).eval()
    check_against_cpu(model, classifier_loss, torch.randn(16, 3, 32, 32), dtype, tolerance)


@precisions
def test_a_taught_classifiers_loss_is_the_cpus(dtype, tolerance):
    teachers = [timm.create_model("test_convnext")]
    model = timm.create_model("ensemble_test_resnet", num_classes=4, teachers=teachers).eval()
    check_against_cpu(model, classifier_loss, torch.randn(16, 3, 32, 32), dtype, tolerance)


def test_a_checkpointed_treenet_under_data_parallel_has_the_cpus_loss():
    def loss_of(model, images, labels):
        if images.is_cuda:
            model.set_grad_checkpointing()
            model = torch.nn.DataParallel(model, device_ids=[0, torch.cuda.device_count() - 1])
        return classifier_loss(model, images, labels)

    settings = {"branch_after": "layer2", "objective": "distillation", "diversity": "adversarial"}
    model = timm.create_model("ensemble_test_resnet", num_classes=4, **settings).eval()
    check_against_cpu(model, loss_of, torch.randn(16, 3, 32, 32), torch.float32, 2e-3)


@pytest.mark.parametrize("settings", [{}, {"window_layer": "layer2"}], ids=str)
def test_a_classifiers_loss_never_waits_for_the_device(settings):
    task = EnsembleTask(timm.create_model("ensemble_test_resnet", num_classes=4, **settings).cuda())
    images, labels = torch.randn(16, 3, 64, 64).cuda(), LABELS.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = task(images, labels)["loss"]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@precisions
@pytest.mark.parametrize("diversity", ["activation", "adversarial"])
def test_biers_loss_is_the_cpus(diversity, dtype, tolerance):
    embedder = BIEREmbedder(32, sizes=(8, 16, 24))
    both = torch.nn.ModuleList([embedder, BIERLoss(embedder, diversity=diversity)])

    def loss_of(both, features, labels):
        return both[1](both[0](features), labels)

    check_against_cpu(both, loss_of, torch.randn(16, 32), dtype, tolerance)


@pytest.mark.parametrize("flags", [[], ["--amp"]], ids=["fp32", "amp"])
@pytest.mark.parametrize(
    ("job", "metric"),
    [("classification", "accuracy"), ("retrieval", "recall@1"), ("detection", "tpr@0.1fppi")],
)
def test_a_job_trains_on_the_gpu_and_scores_the_same_on_the_cpu(cli, job, metric, flags):
    cli("train", f"{job}/demo", "--device", "cuda", "--work-dir", "run", *flags)
    on_gpu = json.loads(Path("run/metrics.json").read_text())[metric]
    on_cpu = cli.json("test", f"{job}/demo", "run/final.pth", "--device", "cpu")[metric]
    assert on_gpu > 0.5
    assert on_cpu == pytest.approx(on_gpu, abs=0.03)
    cli("export", "run/final.pth", "export")


@pytest.mark.parametrize("separate", [False, True])
def test_a_search_on_the_gpu_gives_the_cpus_scores(separate):
    vectors, labels = torch.randn(300, 16), torch.arange(300) % 20
    apart = {"gallery": torch.randn(300, 16), "gallery_labels": labels} if separate else {}
    expected = evaluate(vectors, labels, **apart)
    assert evaluate(vectors.cuda(), labels.cuda(), **apart) == pytest.approx(expected, abs=1e-3)
