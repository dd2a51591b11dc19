import deepspeed
from torch import nn

deepspeed.init_distributed()
net = deepspeed.pipe.PipelineModule([nn.Linear(8, 8)], num_stages=1)
deepspeed.initialize(model=net, model_parameters=net.parameters(), config="ds_config.json")
