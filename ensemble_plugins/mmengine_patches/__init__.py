"""The patches to mmengine that both the detection plugin and the commands need."""
