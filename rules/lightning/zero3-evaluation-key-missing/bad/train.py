from lightning.pytorch.strategies import DeepSpeedStrategy
from toy import Toy, fit


class Mine(Toy):
    def test_step(self, batch, batch_idx):
        self.net(batch)


config = {"zero_optimization": {"stage": 3}}
model = Mine()
trainer = fit(model, strategy=DeepSpeedStrategy(config=config), enable_checkpointing=False)
trainer.test(model, model.train_dataloader())
