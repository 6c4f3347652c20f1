"""A plain loop on public names gives ``train``'s losses, with teachers and unlabelled images."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from PIL import Image
from timm.data import create_transform
from timm.models._hub import save_for_hf
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder

import ensemble_plugins
from ensemble_plugins import Indexed, Teachers, find_learning_rate
from ensemble_plugins.classification import EnsembleTask, linear_probe, wrap
from ensemble_plugins.retrieval import BIEREmbedder, MultiDepthTrunk, SplitHeadLoss, TeacherLoss

NAME, EPOCHS, BATCH, STEPS = "test_convnext", 2, 8, 12
LOSSES = []


@HOOKS.register_module(force=True)
class LossesHook(Hook):
    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        LOSSES.append(outputs["loss"].item())


@pytest.fixture
def sets(cli, tmp_path, write_classes):
    """Write the images, a start that sees little and a teacher that sees more."""
    everything = sorted(write_classes(tmp_path / "all", images=18).rglob("*.png"))
    parts = ["data/train"] * 9 + ["data/val"] * 3 + ["data/test"] * 3 + ["extra"] * 3
    for number, path in enumerate(everything):
        (folder := Path(parts[number % 18], path.parent.name)).mkdir(parents=True, exist_ok=True)
        stripes = (
            np.random.default_rng(number).integers(-30, 30, (4, 4, 1)).repeat(8, 0).repeat(8, 1)
        )
        pixels = (np.array(Image.open(path)) + stripes).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(folder / path.name)
    start = timm.create_model(NAME, num_classes=0)
    start.stem[0].weight.data.copy_(start.stem[0].weight.mean(1, keepdim=True))  # colour blind
    torch.save(start.state_dict(), "start.pth")
    narrow = {"dims": (16, 16, 16, 16)}  # so that these few images settle every direction
    teacher = timm.create_model(NAME, num_classes=0, **narrow)
    teacher.pretrained_cfg["input_size"] = 3, 32, 32
    save_for_hf(teacher, "teacher", model_args=narrow, safe_serialization=True)
    scale = {key: start.pretrained_cfg[key] for key in ("mean", "std")}
    transform = create_transform(32, crop_pct=1, **scale)
    return [ImageFolder(part, transform) for part in ("data/train", "data/val", "extra")]


def train(job, **options):
    options |= {f"{p}_dataloader.dataset.size": 32 for p in ("train", "test")}
    options |= {f"{p}_dataloader.dataset.crop_share": 1.0 for p in ("train", "test")}
    options |= {"train_dataloader.dataset.augment": "none", "train_dataloader.batch_size": BATCH}
    options |= {
        "train_dataloader.sampler": {"_delete_": True, "type": "DefaultSampler", "shuffle": False}
    }
    options |= {"load_from": "start.pth", "custom_hooks": [{"type": "LossesHook"}], "amp": False}
    options |= {"train_cfg.max_epochs": EPOCHS, "param_scheduler": None}
    LOSSES.clear()
    given = {"model": NAME, "teachers": ["teacher"], "unlabelled": "extra", "device": "cpu"}
    return ensemble_plugins.train(
        f"{job}/ensemble_resnet18", data="data", cfg_options=options, **given
    )


def start(classes):
    torch.manual_seed(0)
    weights = {"file": "start.pth", "num_classes": -1}
    return timm.create_model(
        NAME, pretrained=True, pretrained_cfg_overlay=weights, num_classes=classes
    )


def shuffled(data):
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))
    return DataLoader(Subset(data, order.tolist()), 32)


def losses_of(step, data, old, new, rate):
    groups = [{"params": old}, {"params": new, "lr": max(2 * rate, 1e-3)}]
    optimiser, losses = torch.optim.AdamW(groups, rate, weight_decay=0.05), []
    for epoch in range(EPOCHS):
        torch.manual_seed(hash((0, epoch, 0)) % 2**31)  # as train seeds each epoch
        for batch in DataLoader(data, BATCH, generator=torch.Generator()):
            optimiser.zero_grad()
            (loss := step(*batch)).backward()
            torch.nn.utils.clip_grad_norm_([*old, *new], 5)
            optimiser.step()
            losses.append(loss.item())
    return losses


def test_a_classifier(sets):
    labelled, val, extra = sets
    metrics = train("classification")

    teachers = Teachers("teacher").fit(labelled, student=start(4), val=val, unlabelled=extra)
    model = wrap(start(4), teachers=teachers, teacher_steps=STEPS * 0.8)
    data, rate = Indexed(labelled, unlabelled=extra), find_learning_rate(model, shuffled(labelled))
    linear_probe(model, shuffled(data))
    task = EnsembleTask(model, torch.nn.CrossEntropyLoss(label_smoothing=0.1))
    new = [*model.head.fc.parameters(), *model.ensemble.parameters()]
    old = [weight for weight in model.parameters() if not any(weight is own for own in new)]
    losses = losses_of(lambda *batch: task(*batch)["loss"], data, old, new, rate)

    assert teachers.weights == [metrics["teachers"]["members"][0]["weight"]] == [1]
    assert rate == metrics["learning_rate"]["rate"]
    assert losses == pytest.approx(LOSSES, rel=1e-3)
    assert len(losses) == STEPS


@pytest.mark.filterwarnings("ignore:.*also train")
def test_an_embedder(sets):
    labelled, val, extra = sets
    metrics = train("retrieval", **{"model.dropped_blocks": 1, "model.depths": 2})

    teachers = Teachers("teacher").fit(labelled, student=start(0), val=val, unlabelled=extra)
    rate = find_learning_rate(start(0), shuffled(labelled), factor=1.75)
    trunk = MultiDepthTrunk(start(0), depths=2, image_size=32, dropped_blocks=1)
    BIEREmbedder(width := sum(trunk.widths), members=1)  # which is fitted after training
    members, taught = (
        SplitHeadLoss(4, width),
        TeacherLoss(width, teachers.widths, steps=STEPS * 0.8),
    )

    def step(images, labels, ids):
        features = trunk(images)
        loss = members(features[labels >= 0], labels[labels >= 0])
        return loss + 4 * taught(features, ref_emb=teachers(images, ids))

    new = [*members.parameters(), *taught.parameters()]
    losses = losses_of(step, Indexed(labelled, extra), [*trunk.parameters()], new, rate)

    assert teachers.weights == [1]
    assert rate == metrics["learning_rate"]["rate"]
    assert losses == pytest.approx(LOSSES, rel=1e-3)
    assert len(losses) == STEPS
