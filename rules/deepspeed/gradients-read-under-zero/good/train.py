import deepspeed
from torch import nn
from zero import loss_of

net = nn.Linear(8, 8)
engine, *_ = deepspeed.initialize(
    model=net, model_parameters=net.parameters(), config="ds_config.json"
)
engine.backward(loss_of(engine))
gradients = [deepspeed.utils.safe_get_full_grad(p) for p in net.parameters()]
print("has gradients:", gradients[0] is not None)
