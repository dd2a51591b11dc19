import deepspeed
from torch import nn
from zero import loss_of

net = nn.Linear(8, 8)
engine, *_ = deepspeed.initialize(
    model=net, model_parameters=net.parameters(), config="ds_config.json"
)
engine.backward(loss_of(engine))
gradients = [p.grad for p in net.parameters()]
print("has gradients:", gradients[0] is not None)
