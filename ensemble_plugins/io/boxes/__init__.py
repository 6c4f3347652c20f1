"""Images with labelled boxes: COCO, Pascal VOC and YOLO."""
