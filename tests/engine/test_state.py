"""The optimiser, its schedule, clipping and the EMA, against stock torch and closed forms."""

import math

import torch
from torch import nn

from tests.support import toys
from tests.support.toys import make_batch, make_trainer


def test_adamw_schedule_clipping_and_ema_match_stock_torch_and_follow_applied_updates():
    batches = [make_batch(step, 16) for step in range(12)]
    optim = {
        "name": "adamw",
        "lr": 0.01,
        "weight_decay": 0.1,
        "schedule": "cosine",
        "warmup_steps": 3,
        "clip_norm": 0.5,
    }
    train = {"steps": 20, "micro_batch_size": 4, "ema_decay": 0.4}
    trainer = make_trainer(optim=optim, train=train, guard={"policy": "skip_step"})
    for batch in batches:
        trainer.step(batch)
        assert trainer.step(make_batch(99, 16, {0: toys.NAN_GRAD})).action == "skipped"

    torch.manual_seed(0)
    model = toys.Net()
    average = {name: value.clone() for name, value in model.state_dict().items()}
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: (n + 1) / 3 if n < 3 else math.cos(math.pi * (n - 3) / 34) ** 2
    )
    for update, batch in enumerate(batches):
        optimizer.zero_grad()
        toys.plain_loss(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        schedule.step()
        decay = min(0.4, (1 + update) / (10 + update))
        average = {name: decay * average[name] + (1 - decay) * value for name, value in model.state_dict().items()}
    toys.assert_close(toys.weights_of(trainer), model.state_dict())
    toys.assert_close(toys.weights_of(trainer, "ema"), average)
