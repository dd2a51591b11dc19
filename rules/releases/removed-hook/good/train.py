from toy import Toy, fit


class Mine(Toy):
    def on_train_epoch_end(self):
        print(self.global_step)


fit(Mine(), strategy="ddp")
