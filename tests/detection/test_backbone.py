import pytest
import timm
import torch

from ensemble_plugins.detection import TimmBackbone


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("test_resnet", {}),
        ("test_convnext", {}),
        ("test_mambaout", {}),  # channels last
        ("test_vit", {"dynamic_img_size": True}),  # every map at one stride
    ],
)
def test_any_family_gives_maps_at_the_anchors_strides(name, options):
    backbone = TimmBackbone(name, strides=(8, 16, 32), model_kwargs=options)
    maps = backbone(torch.randn(1, 3, 64, 96))
    assert [each.shape[1] for each in maps] == backbone.model.feature_info.channels()
    assert [tuple(each.shape[2:]) for each in maps] == [(8, 12), (4, 6), (2, 3)]


def test_weights_are_fetched_for_training_alone_and_statistics_stay_fixed(monkeypatch):
    create, calls = timm.create_model, []

    def offline(name, pretrained=False, **options):
        calls.append(pretrained)
        torch.manual_seed(pretrained)
        return create(name, **options)

    monkeypatch.setattr(timm, "create_model", offline)
    backbone = TimmBackbone("test_resnet", pretrained=True)
    assert calls == [False]
    backbone.init_weights()
    images = torch.randn(2, 3, 32, 32)
    expected = offline("test_resnet", True, features_only=True).eval()(images)[-3:]
    torch.testing.assert_close(list(backbone.train()(images)), expected)


@pytest.mark.parametrize("name", ["test_convnext", "test_mambaout"])
def test_maps_are_channels_first_in_memory_too(name):
    assert all(each.is_contiguous() for each in TimmBackbone(name)(torch.randn(1, 3, 64, 96)))


@pytest.mark.parametrize(
    ("name", "last"),
    [
        ("test_resnet", "layer1."),
        ("test_convnext", "stages_0."),
        ("test_efficientnet", "blocks.1."),
    ],
)
def test_pretrained_layers_are_frozen_up_to_a_stride(name, last):
    def frozen(pretrained):
        model = TimmBackbone(name, pretrained, frozen_stride=4).model
        return [key for key, parameter in model.named_parameters() if not parameter.requires_grad]

    names = [key for key, _ in TimmBackbone(name).model.named_parameters()]
    assert (
        frozen(True) == names[: max(n for n, key in enumerate(names) if key.startswith(last)) + 1]
    )
    assert not frozen(False)
