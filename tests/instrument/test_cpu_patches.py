"""The patches that let the frameworks shard on CPU ranks."""

import pytest
from support import write

SCRIPT = """
    import deepspeed, torch
    from zero import train

    pending, start = [], deepspeed.comm.all_gather_into_tensor

    class Handle:
        def __init__(self, work):
            self.work = work
            pending.append(self)

        def wait(self):
            self.work.wait()
            pending.remove(self)

    def all_gather(*args, **kwargs):
        work = start(*args, **kwargs)
        return work and Handle(work)

    deepspeed.comm.all_gather_into_tensor = all_gather
    net = torch.nn.Linear(8, 8)
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 3}}
    train(config, net, torch.optim.AdamW(net.parameters()))
    print("never waited for:", len(pending))
"""


@pytest.mark.requires("deepspeed<0.19.8")
def test_zero3_waits_for_each_all_gather_under_gloo(replay, tmp_path):
    write(tmp_path, {"train.py": SCRIPT})
    failure, output = replay(tmp_path)
    assert failure is None
    assert "never waited for: 0" in output
