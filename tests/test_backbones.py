"""The contract for everything that takes a timm backbone, on the smallest model of a family.

The sample holds families that are built unlike the rest. WHOLE_ZOO=1 takes every family, and
WHOLE_ZOO=volo,cait those named. classification/ensemble/test_zoo.py has the contract of ``wrap``.
"""

import copy
from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import ensemble_plugins
from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.jobs.classification.job import ClassificationJob
from ensemble_plugins.app.jobs.retrieval.prefix import FrozenPrefix
from ensemble_plugins.core.measures import count_flops
from ensemble_plugins.retrieval import BIEREmbedder, MultiDepthTrunk
from tests.timm_families import FAMILIES, smallest

JOB = ClassificationJob()
STAGES = {"depths": (1, 1, 1, 2), "num_heads": (1, 1, 1, 1)}
# Each with keywords that shrink it, and the widths that its last blocks then have.
SAMPLE = {
    "tiny_vit_5m_224": ({"embed_dims": (8, 8, 16, 24), **STAGES}, (24, 24, 24)),
    "swinv2_cr_tiny_224": ({"embed_dim": 4, "img_size": 64, **STAGES}, (32, 32, 32)),
    "gcvit_xxtiny": ({"embed_dim": 16}, (128, 128, 128)),
    "nest_tiny": ({"img_size": 32, "mlp_ratio": 0.1}, (384, 384, 384)),
    "cait_xxs24_224": ({"embed_dim": 16, "depth": 2}, (16, 16, 16)),
    "crossvit_tiny_240": ({"embed_dim": [12, 24], "depth": [[1, 1, 0]]}, (24, 24, 36)),
    "levit_128s": ({"embed_dim": (16, 16, 24), "depth": (1, 1, 3)}, (24, 24, 24)),
    "mobilevitv2_050": ({}, (128, 128, 256)),
}
TRAINED = {
    "volo_d1_224": {"img_size": 32, "mlp_ratio": 0.1},  # two heads give its logits
    "lambda_resnet26t": {},  # it has a 3-D convolution
}


@torch.no_grad()
def disturb(model):
    """Move every weight as training would, so that none is still zero."""
    for parameter in model.parameters():
        parameter.add_(0.02 * torch.randn_like(parameter))
    return model


def images_for(model, kwargs):
    channels, *size = model.pretrained_cfg["input_size"]
    return torch.randn(2, channels, *([kwargs["img_size"]] * 2 if "img_size" in kwargs else size))


@torch.no_grad()
def check_average(name, kwargs):
    first = disturb(timm.create_model(name, num_classes=5, **kwargs)).eval()
    second, unused = disturb(copy.deepcopy(first)), copy.deepcopy(first)
    images = images_for(first, kwargs)[:1]
    first(images)  # as a validation would
    mean = ensemble_plugins.average([first, second])
    unused.load_state_dict(mean.state_dict())
    torch.testing.assert_close(mean(images), unused(images), atol=0, rtol=0)


def check_trunk(name, kwargs):
    backbone = timm.create_model(name, num_classes=0, **kwargs).eval()
    unused, images = copy.deepcopy(backbone), images_for(backbone, kwargs)
    trunk = MultiDepthTrunk(backbone, pooling="stock", image_size=kwargs.get("img_size"))
    backbone.load_state_dict(disturb(unused).state_dict())
    with torch.no_grad():
        features = trunk(images)
        own = F.normalize(unused(images[1:]))
        torch.testing.assert_close(features[1:, -trunk.widths[-1] :], own, atol=1e-5, rtol=0)
        torch.testing.assert_close(features[1:], trunk(images[1:]), atol=1e-5, rtol=0)
    channels = {size for weight in backbone.parameters() for size in weight.shape[:2]}
    assert set(trunk.widths[:-1]) <= channels
    FrozenPrefix(trunk, 1)
    (trunk(images[:1]) * torch.randn(sum(trunk.widths))).sum().backward()
    assert any(p.grad is not None and p.grad.any() for p in backbone.parameters())
    return trunk


def check_training_and_calibration(name, kwargs, tiny):
    size = kwargs.get("img_size") or min(timm.get_pretrained_cfg(name).input_size[1:])
    size = size if kwargs or timm.get_pretrained_cfg(name).fixed_input_size else min(size, 128)
    options = {"model.name": name, "model.model_kwargs": kwargs, "train_dataloader.batch_size": 2}
    options |= {f"{part}_dataloader.dataset.size": size for part in ("train", "test")}
    for path in [path for path in Path("data").glob("*/*") if int(path.stem) > 1]:
        path.unlink()
    for folder in ("class2", "class3"):
        Path("data", folder).rename(f"{name}_{folder}")
    metrics = tiny(name, options=options)
    assert metrics["nll"] > 0
    trained = Checkpoint.read(f"{name}/final.pth")
    (before, images), (after, _) = map(JOB.deployed, (trained, JOB.calibrate(trained, 2.0)))
    with torch.no_grad():
        torch.testing.assert_close(2 * after(images[:1]), before(images[:1]))


@pytest.mark.parametrize("name", ["tiny_vit_5m_224", "levit_128s"])
def test_an_average_computes_with_its_own_weights(name):
    check_average(name, SAMPLE[name][0])


@pytest.mark.parametrize("name", SAMPLE)
def test_a_trunk_pools_each_blocks_channels(name):
    kwargs, widths = SAMPLE[name]
    assert check_trunk(name, kwargs).widths == widths


@pytest.mark.parametrize("name", TRAINED)
def test_a_backbone_trains_and_takes_a_temperature(name, tiny):
    check_training_and_calibration(name, TRAINED[name], tiny)


@pytest.mark.skipif(not FAMILIES, reason="set WHOLE_ZOO=1; it takes many minutes")
@pytest.mark.parametrize("family", FAMILIES or [None])
def test_every_family(family, tiny):
    name = smallest(family)
    check_average(name, {})
    check_trunk(name, {})
    check_training_and_calibration(name, {}, tiny)


def test_a_block_before_the_class_token_joins_is_averaged():
    backbone = timm.create_model("cait_xxs24_224", num_classes=0, embed_dim=16, depth=2).eval()
    trunk, images = MultiDepthTrunk(backbone, ["blocks.1"]), torch.randn(2, 3, 224, 224)
    patches = backbone.blocks(backbone.patch_embed(images) + backbone.pos_embed)
    torch.testing.assert_close(trunk(images)[:, :16], F.normalize(patches.mean(1)))


def test_a_trunk_refuses_weights_that_were_trained_on_another_reading():
    backbone = timm.create_model("cait_xxs24_224", num_classes=0, embed_dim=16, depth=2)
    weights = MultiDepthTrunk(backbone, probe_layouts=False).state_dict()
    with pytest.raises(RuntimeError, match="probed_layouts"):
        MultiDepthTrunk(backbone).load_state_dict(weights)


def test_a_probed_trunk_is_rebuilt_from_its_state_dict(tmp_path):
    name, (kwargs, _) = "cait_xxs24_224", SAMPLE["cait_xxs24_224"]
    trunk = MultiDepthTrunk(timm.create_model(name, num_classes=0, **kwargs))
    model = nn.ModuleDict({"trunk": trunk, "embedder": BIEREmbedder(trunk.widths)}).eval()
    torch.save(model.state_dict(), tmp_path / "model.pth")
    loaded = ensemble_plugins.load(tmp_path / "model.pth", model=name, model_kwargs=kwargs)
    photo = Image.effect_mandelbrot((224, 224), (-2, -1, 1, 1), 50).convert("RGB")
    images = timm.data.create_transform(**timm.data.resolve_model_data_config(trunk.backbone))(
        photo
    )
    vector = torch.tensor(loaded.predict([photo])[0]["vector"])
    torch.testing.assert_close(vector, model.embedder(trunk(images[None]))[0])


def test_logits_that_a_temperature_would_distort_are_refused(tiny, monkeypatch):
    head = timm.models.ResNet.forward_head
    monkeypatch.setattr(timm.models.ResNet, "forward_head", lambda *call: head(*call) + 1)
    with pytest.raises(ValueError, match=r"test_resnet.*calibrate=False"):
        tiny(options={"calibrate": 2.0})


def test_flops_count_attention():
    tokens, width = 101, 64
    model = timm.create_model("test_vit", depth=1, num_classes=0).eval()
    layers = [m for m in model.blocks.modules() if isinstance(m, nn.Linear)]
    products = (tokens - 1) * model.patch_embed.proj.weight.numel()
    products += tokens * sum(layer.weight.numel() for layer in layers) + 2 * tokens**2 * width
    assert count_flops(model, torch.zeros(1, 3, 160, 160)) == 2 * products
