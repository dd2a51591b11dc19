from toy import Toy, fit


class Mine(Toy):
    def training_epoch_end(self, outputs):
        print(len(outputs))


fit(Mine(), strategy="ddp")
