from torch import nn
from toy import Toy, fit


class Mine(Toy):
    is_built = False

    def configure_model(self):
        if not self.is_built:
            self.net, self.is_built = nn.Linear(8, 8), True

    def test_step(self, batch, batch_idx):
        self.net(batch)


model = Mine()
trainer = fit(model, strategy="ddp")
trained = model.net
trainer.test(model, model.train_dataloader())
print("tests what was trained:", model.net is trained)
