"""Stock ATSS on any timm backbone, for a COCO, Pascal VOC or YOLO folder: the default."""

_base_ = "./taught_atss.py"

# The time that a teacher would take earns more when it is spent on epochs.
teachers = None
from_data = dict(epochs=28)

baseline = None  # `compare` then judges a teacher against this detector
rivals = dict(longer=dict(from_data=dict(epochs=33)))
