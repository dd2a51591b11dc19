from lightning.pytorch.strategies import ModelParallelStrategy
from toy import Toy, fit

strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
fit(Toy(), strategy=strategy, enable_checkpointing=False)
