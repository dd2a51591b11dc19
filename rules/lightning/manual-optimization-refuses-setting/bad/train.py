from toy import Toy, fit


class Mine(Toy):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.net(batch).sum())
        self.optimizers().step()


fit(Mine(), strategy="ddp", gradient_clip_val=1.0)
