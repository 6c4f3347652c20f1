"""The backbones among which an `auto` config chooses. All are Apache-2.0."""

max_latency = None  # --latency. Without one, it is the time of a ResNet-18 at 224 px
# `int8` is the quantisation under which one may count, where it is too slow in float32.
candidates = [
    dict(name="mobilenetv3_small_100.lamb_in1k", sizes=[128, 224]),
    dict(name="mobilenetv4_conv_small.e2400_r224_in1k", sizes=[128, 192, 256]),
    dict(name="resnet18.a1_in1k", sizes=[128, 224], int8="static"),
    dict(name="mobilenetv3_large_100.miil_in21k", sizes=[128, 160, 224]),
    dict(name="efficientnet_b0.ra_in1k", sizes=[112, 160, 224]),
    dict(name="hgnetv2_b0.ssld_stage2_ft_in1k", sizes=[128, 224]),
    dict(name="tiny_vit_5m_224.dist_in22k", sizes=[224]),
    dict(name="vit_small_patch14_dinov2.lvd142m", sizes=[84, 112, 154, 224], int8="dynamic"),
    dict(name="convnext_tiny.fb_in22k", sizes=[96, 128, 160, 224], int8="dynamic"),
]
