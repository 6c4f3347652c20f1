"""What every shipped config shares."""

amp = "auto"  # train in bfloat16 on a processor that has the instructions
data_root = None  # --data
default_scope = "mmengine"
default_hooks = dict(logger=dict(type="LoggerHook", interval=10, ignore_last=False))
randomness = dict(seed=0)
test_cfg = dict(type="TestLoop")
