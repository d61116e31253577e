"""A small training loop with clipping and loss scaling."""

import torch
import torch.nn.functional as F

OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, lr=0.3, momentum=0.9, weight_decay=1e-3),
    "foreach": lambda p: torch.optim.AdamW(p, lr=0.02, foreach=True),
    "fused": lambda p: torch.optim.AdamW(p, lr=0.02, fused=True),
}


def results(model, x, call=None):
    """The output, and the gradients of half its squared norm."""
    x = x.detach().requires_grad_()
    y = (model if call is None else call)(x)
    return y.detach(), *torch.autograd.grad(y, (x, *model.parameters()), y.detach())


def train(model, optimizer, x, target, steps, autocast=None, scale=1024.0):
    scaler = torch.amp.GradScaler(x.device.type, scale, enabled=autocast is torch.float16)
    losses = []
    for _ in range(steps):
        with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
            loss = F.mse_loss(model(x).to(target.dtype), target)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)
