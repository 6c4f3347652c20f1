"""What mmcv and mmengine need in order to run on current torch."""
