import pytest
import timm
import torch
import torch.nn.functional as F

from ensemble_plugins.app.jobs.retrieval.prefix import FrozenPrefix
from ensemble_plugins.retrieval import BIEREmbedder, BIERLoss, MultiDepthTrunk
from ensemble_plugins.retrieval.network.trunk import shorten

BACKBONES = {
    "resnet18": ["layer4.0", "layer4.0"],
    "test_vit": ["blocks.3", "blocks.4"],
    "convnext_atto": ["stages.3.blocks.0", "stages.3.blocks.0"],
    "mobilenetv3_small_050": ["blocks.4.0", "blocks.4.1"],  # its head is wider than its features
    "swin_tiny_patch4_window7_224": ["layers.3.blocks.0", "layers.3.blocks.0"],
}


@pytest.mark.parametrize("name", BACKBONES)
def test_a_backbone_trains_and_can_continue_from_its_frozen_prefix(name):
    backbone = timm.create_model(name, num_classes=0).eval()
    trunk = MultiDepthTrunk(backbone, pooling="stock")
    assert trunk.layers == BACKBONES[name]
    prefix, embedder = FrozenPrefix(trunk, 1), BIEREmbedder(trunk.widths, embedding_size=24)
    images = torch.randn(3, *backbone.pretrained_cfg["input_size"])
    with prefix.recording() as outputs:
        features = trunk(images)
    torch.testing.assert_close(features[:, -trunk.widths[-1] :], F.normalize(backbone(images)))
    with prefix.replaying(outputs[0]):
        torch.testing.assert_close(trunk(torch.zeros_like(images[:1])), features)
    BIERLoss(embedder)(embedder(features), torch.tensor([0, 0, 1])).backward()
    trained = [p for p in backbone.parameters() if p.requires_grad]
    assert 0 < len(trained) < len(list(backbone.parameters())) / 2
    assert all(parameter.grad is not None for parameter in trained)


@pytest.mark.parametrize(
    ("name", "depths", "layers", "widths"),
    [
        ("resnet50", 3, ["layer4.0", "layer4.1"], (2048, 2048, 2048)),
        ("resnet50", 4, ["layer4.0", "layer4.0", "layer4.1"], (2048, 2048, 2048, 2048)),
        ("resnet10t", 3, ["layer2.0", "layer3.0"], (128, 256, 512)),
        ("resnet18", ["layer3.1", "layer4.0"], ["layer3.1", "layer4.0"], (256, 512, 512)),
    ],
)
def test_an_earlier_stage_is_read_only_by_name_or_for_want_of_blocks(name, depths, layers, widths):
    trunk = MultiDepthTrunk(timm.create_model(name, num_classes=0), depths, image_size=64)
    assert (trunk.layers, trunk.widths) == (layers, widths)


def test_a_rectified_map_is_pooled_by_its_generalised_mean():
    backbone, images = (
        timm.create_model("test_resnet", num_classes=0).eval(),
        torch.randn(2, 3, 64, 64),
    )
    expected = F.normalize(F.lp_pool2d(backbone.forward_features(images), 3, 2).flatten(1))
    torch.testing.assert_close(MultiDepthTrunk(backbone, 1)(images), expected, atol=1e-4, rtol=0)


def test_each_member_reads_its_own_depth():
    embedder, features = BIEREmbedder((3, 5), (4, 6)), torch.randn(2, 8, requires_grad=True)
    embedder(features)[:, :4].sum().backward()
    assert features.grad.any(0).tolist() == [True] * 3 + [False] * 5


def test_a_shortened_resnet_is_the_one_built_with_fewer_blocks():
    backbone = timm.create_model("resnet18", num_classes=0).eval()
    built = timm.create_model("resnet18", num_classes=0, layers=(2, 2, 2, 1)).eval()
    shorten(backbone, 1, 32)
    built.load_state_dict(backbone.state_dict())
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(backbone(images), built(images))
    assert MultiDepthTrunk(backbone, image_size=32).layers == ["layer3.0", "layer3.1"]


@pytest.mark.parametrize(
    ("name", "blocks", "cause"),
    [("test_resnet", 4, "below the backbone's 4"), ("test_efficientnet", 1, "does not run")],
)
def test_blocks_that_cannot_be_dropped_are_refused(name, blocks, cause):
    with pytest.raises(ValueError, match=cause):
        shorten(timm.create_model(name, num_classes=0), blocks, 32)
