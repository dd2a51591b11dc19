import deepspeed
from torch import nn
from zero import loss_of, report

net = nn.Linear(8, 8)
engine, *_ = deepspeed.initialize(
    model=net, model_parameters=net.parameters(), config="ds_config.json"
)
for _ in range(4):
    engine.backward(loss_of(engine))
    engine.step()
report(engine)
