"""An ordinary Lightning script, which knows nothing of podlaunch. A callback lets the test kill or hold a rank."""

from kit import ATTEMPT, WORKER, os, pause, signal, tell
from lightning_net import Net, digest, loader, pl


class Interrupt(pl.Callback):
    def on_train_batch_start(self, trainer, *_):
        if ATTEMPT == 1 and trainer.global_step == 10:
            tell(f"held-{WORKER}")
            pause("go on")
            if WORKER == 1 and os.environ.get("KILL"):
                os.kill(os.getpid(), signal.SIGKILL)


pl.seed_everything(1)
model, best = Net(), pl.callbacks.ModelCheckpoint(monitor="val_loss", save_top_k=2, save_last=True)
trainer = pl.Trainer(max_epochs=4, callbacks=[best, Interrupt()], log_every_n_steps=1)
trainer.fit(model, loader(), loader(False))
final = digest(model)
trainer.test(dataloaders=loader(False), ckpt_path="best")
loaded = Net.load_from_checkpoint(best.best_model_path)
tell(f"ended-{WORKER}", {"trained": model.trained, "final": final, "best": [digest(model), digest(loaded)]})
