"""What every shipped config shares."""

amp = "auto"  # train in bfloat16 where the device has it, and in float16 on an older GPU
data_root = None  # --data
default_scope = "mmengine"
default_hooks = dict(logger=dict(type="LoggerHook", interval=10, ignore_last=False))
randomness = dict(seed=0)
test_cfg = dict(type="TestLoop")
