"""Letting SSD predict. mmdet 3.3.0 asks every head's ``loss_cls``, and ``SSDHead`` has none."""

from mmdet.models.dense_heads import SSDHead

SSDHead.loss_cls = None
