from torch import nn
from toy import Toy, fit


class Mine(Toy):
    def configure_model(self):
        self.net = nn.Linear(8, 8)

    def test_step(self, batch, batch_idx):
        self.net(batch)


model = Mine()
trainer = fit(model, strategy="ddp")
trained = model.net
trainer.test(model, model.train_dataloader())
print("tests what was trained:", model.net is trained)
