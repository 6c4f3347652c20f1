"""What a loader gives, whatever its workers, and what a step costs the device."""

from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine import Config
from mmengine.logging import MessageHub
from mmengine.runner import set_random_seed
from PIL import Image
from skimage.data import astronaut
from timm.data import create_transform
from torch.optim.optimizer import register_optimizer_step_post_hook

import ensemble_plugins.app.jobs.classification.dataset  # noqa: F401 - registers it
from ensemble_plugins.app.engine.data import images
from ensemble_plugins.app.engine.runner import devices, loaders, precision
from ensemble_plugins.app.engine.runner.hooks.ema import RecentAverage
from ensemble_plugins.app.engine.runner.logs import PatientHub
from ensemble_plugins.app.jobs.retrieval import sampler
from ensemble_plugins.io.resized import keeping_copies

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def build(root, augment="crop", **settings):
    dataset = {"type": "ClassFolders", "data_root": str(root), "split": "all", "size": 16}
    settings |= {"sampler": {"type": "DefaultSampler", "shuffle": False}}
    settings |= {"collate_fn": {"type": "default_collate"}}
    return loaders.build_loader({"dataset": dataset | {"augment": augment}, **settings}, 0, False)


def epoch(loader):
    return torch.cat([batch["inputs"] for batch in loader])


def test_batches_depend_on_the_epoch_and_not_on_the_workers(tmp_path, write_classes):
    write_classes(tmp_path, classes=2, images=4)
    alone, helped = (build(tmp_path, batch_size=3, num_workers=count) for count in (0, 2))
    stream = torch.get_rng_state()
    first, second = epoch(alone), epoch(alone)
    assert not torch.equal(first, second)
    assert torch.equal(first, epoch(helped))
    workers = [worker.pid for worker in helped._iterator._workers]
    assert torch.equal(second, epoch(helped))
    assert workers == [worker.pid for worker in helped._iterator._workers]
    helped.set_epoch(0)
    assert torch.equal(first, epoch(helped))
    assert torch.equal(stream, torch.get_rng_state())


def test_the_device_decides_what_a_loader_leaves_out(tmp_path, write_classes, monkeypatch):
    write_classes(tmp_path, classes=2, images=10)
    monkeypatch.setattr(loaders, "cores_at_hand", lambda: 8)
    assert (build(tmp_path, batch_size=1).num_workers, len(build(tmp_path))) == (2, 2)
    monkeypatch.setattr(loaders, "get_device", lambda: "cuda")
    loader = build(tmp_path, batch_size=1)
    assert (loader.num_workers, loader.pin_memory, loader.persistent_workers) == (7, True, True)
    assert len(build(tmp_path)) == 1


@pytest.mark.parametrize("augment", ["crop", "none"])
def test_a_large_photo_is_decoded_once_and_again_when_it_changes(tmp_path, monkeypatch, augment):
    random, decoded, read = np.random.default_rng(0), [], images.read_image

    def write(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 255, (600, 800, 3), np.uint8)).save(path)

    for name in ("a/0.jpg", "a/1.jpg", "b/0.jpg", "b/1.jpg"):
        write(tmp_path / "data" / name)
    expected = epoch(build(tmp_path / "data", augment, num_workers=0))
    monkeypatch.setattr(images, "read_image", lambda *a: decoded.append(read(*a)) or decoded[-1])
    with keeping_copies(tmp_path):
        for _ in range(2):
            assert torch.equal(epoch(build(tmp_path / "data", augment, num_workers=0)), expected)
        assert [image.width for image in decoded] == [100 if augment == "crop" else 800] * 4
        write(tmp_path / "data/a/0.jpg")
        epoch(build(tmp_path / "data", augment, num_workers=0))
        assert len(decoded) == 5
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_a_crop_is_timms_to_rounding():
    photo, augment = (
        Image.fromarray(astronaut()[:60, :80]),
        {"scale": (0.4, 1), "color_jitter": None},
    )
    theirs = create_transform(32, True, interpolation="bicubic", normalize=False, **augment)
    crops = []
    for transform in (images.image_transform(32, augment=augment), theirs):
        set_random_seed(0)
        crops.append(torch.stack([transform(photo) for _ in range(8)]).int())
    torch.testing.assert_close(*crops, atol=2, rtol=0)


def test_ranks_divide_a_balanced_epoch(tmp_path, write_classes, monkeypatch):
    dataset = build(write_classes(tmp_path)).dataset
    monkeypatch.setattr(sampler, "get_world_size", lambda: 4)
    assert len(list(sampler.ClassBalancedSampler(dataset, 5, 3000, 0))) == 750


def test_a_step_has_few_groups_and_the_log_is_read_only_for_its_lines(tiny, monkeypatch):
    groups, reads, fetch = [], [], PatientHub._fetch
    monkeypatch.setattr(
        PatientHub, "_fetch", lambda hub: (reads.append(len(hub._pending)), fetch(hub))
    )
    options = {"optim_wrapper.paramwise_cfg": {"custom_keys": {"network.fc": {"lr_mult": 2}}}}
    with register_optimizer_step_post_hook(lambda o, *_: groups.append(o.param_groups)):
        tiny(options={**options, "train_dataloader.batch_size": 2, "ema": True})
    body, head = groups[0]
    assert (head["lr"], len(head["params"])) == (pytest.approx(2 * body["lr"]), 2)
    assert len([count for count in reads if count]) == -(-len(groups) // 10)
    assert "grad_norm" in min(Path("run").glob("*/*.log")).read_text()


def test_the_log_holds_what_mmengines_would():
    hubs = PatientHub("patient"), MessageHub("stock")
    for hub in hubs:
        for value in (1.5, 2.0, float("inf")):
            hub.update_scalar("loss", torch.tensor([value]), count=2)
    np.testing.assert_equal(*(hub.get_scalar("loss").data for hub in hubs))


def test_a_shared_weight_is_averaged_once():
    layer = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
    alone, twice = layer, torch.nn.Sequential(layer, layer)
    averages = [RecentAverage(model, span=1.0, decay=1.0, interval=1) for model in (alone, twice)]
    for value in (1.0, 2.0, 6.0):
        layer.weight.fill_(value)
        for average, model in zip(averages, (alone, twice), strict=True):
            average.update_parameters(model)
    assert 2 < averages[0].module.weight.item() == averages[1].module[1].weight.item() < 6


@pytest.mark.parametrize(
    ("has_bfloat16", "wrapper"), [(True, "BFloat16OptimWrapper"), (False, "AmpOptimWrapper")]
)
def test_a_gpu_trains_in_half_precision_by_default(monkeypatch, has_bfloat16, wrapper):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bfloat16)
    monkeypatch.setattr(torch, "autocast", lambda *arguments: arguments[:2])
    config = Config({"amp": "auto", "optim_wrapper": {"type": "OptimWrapper"}})
    assert precision.optim_wrapper_type(config, "cuda") == wrapper
    dtype = torch.bfloat16 if has_bfloat16 else torch.float16
    assert precision.training_precision(config, "cuda:1") == ("cuda", dtype)


def test_tf32_and_the_benchmark_are_on_only_while_a_gpu_trains(monkeypatch):
    def switches():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.benchmark

    monkeypatch.setattr(precision, "get_device", lambda: "cuda")
    config = Config({"train_dataloader": {"dataset": {"size": 224}}})
    with precision.fast_kernels(config):
        assert switches() == (True, True)
    assert switches() == (False, False)


def test_a_rank_uses_its_own_gpu_whatever_the_index(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr("mmengine.device.utils.DEVICE", "cpu")
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    assert devices.join_ranks("cuda:0") == "cuda:1"
