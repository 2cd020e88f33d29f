"""Trains a tiny transformers model and prints its losses: frameworks.py FRAMEWORK BACKEND"""

import json
import sys

import torch
import torch.distributed as dist
import transformers

import torch_mscc


def with_accelerate(backend, model, loader, optimizer):
    import accelerate

    dist.init_process_group(backend)  # on the CPU, accelerate accepts no backend's name
    accelerator, losses = accelerate.Accelerator(cpu=True), []
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for tokens in loader:
        optimizer.zero_grad()
        accelerator.backward(loss := model(tokens, labels=tokens).loss)
        optimizer.step()
        losses.append(accelerator.gather(loss.detach()[None]).mean().item())
    return losses


def with_lightning(backend, model, loader, optimizer):
    import lightning

    losses = []

    class Module(lightning.LightningModule):
        def training_step(self, tokens):
            loss = self.model(tokens, labels=tokens).loss
            losses.append(self.trainer.strategy.reduce(loss.detach().clone()).item())
            return loss

        def configure_optimizers(self):
            return optimizer

    (module := Module()).model = model
    strategy = lightning.pytorch.strategies.DDPStrategy(process_group_backend=backend)
    lightning.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, barebones=True
    ).fit(module, loader)
    return losses


if __name__ == "__main__":
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_positions=16, n_embd=32, n_layer=2, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    loader = torch.utils.data.DataLoader((torch.randint(50, (96, 1)) + torch.arange(16)) % 50, 4)
    train = {"accelerate": with_accelerate, "lightning": with_lightning}[sys.argv[1]]
    losses = train(sys.argv[2], model, loader, torch.optim.AdamW(model.parameters(), 1e-2))
    if dist.get_rank() == 0:
        print("result:", json.dumps([losses, sum(torch_mscc.stats()["calls"]["cpu"].values())]))
