"""Models with blocks that keep state, or that the probe has doubts about. The stacks map four values to five."""

import torch
from torch import nn


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        # Five rows do not divide between two ranks or three.
        self.inner = nn.Linear(8, 5)
        self.outer = nn.Linear(5, 8)

    def forward(self, hidden):
        return hidden + self.outer(self.inner(hidden).tanh())


class Stack(nn.Module):
    def __init__(self, layer=Layer):
        super().__init__()
        self.embed = nn.Linear(4, 8)
        self.blocks = nn.Sequential(layer(), layer())
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        return self.head(self.blocks(self.embed(x)))


class Normalised(Layer):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)

    def forward(self, hidden):
        return super().forward(self.norm(hidden))


class Centred(Layer):
    """Keeps a running mean in a frozen parameter, as a codebook does."""

    def __init__(self):
        super().__init__()
        self.centre = nn.Parameter(torch.zeros(8), requires_grad=False)

    def forward(self, hidden):
        if self.training:
            self.centre.data.lerp_(hidden.detach().mean(dim=0), 0.1)
        return super().forward(hidden - self.centre)


class Clipped(Layer):
    """Writes to a trained parameter."""

    def forward(self, hidden):
        self.inner.weight.data.clamp_(-0.2, 0.2)
        return super().forward(hidden)


class Drifting(Layer):
    """Writes to a trained parameter once a test has set `rate`, and by another amount on each rank."""

    rate = 0

    def forward(self, hidden):
        if self.training and self.rate:
            self.inner.bias.data.add_(hidden.detach().mean(), alpha=self.rate)
        return super().forward(hidden)


class Wasteful(Layer):
    """Has a layer that is never used, and one that is cut off from the loss."""

    def __init__(self):
        super().__init__()
        self.unused = nn.Linear(8, 8)
        self.cut_off = nn.Linear(8, 8)

    def forward(self, hidden):
        return super().forward(hidden) + self.cut_off(hidden).detach()


class Comparing(Layer):
    def forward(self, hidden):
        return super().forward(hidden - hidden.mean(dim=0))


class Counting(Layer):
    """Depends on a number that no checkpoint holds."""

    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, hidden):
        self.calls += self.training
        return super().forward(hidden) * (1 + 1 / (1 + self.calls))


class Student(Stack):
    """Has a teacher that arrives in evaluation mode and runs without gradients, but was never frozen."""

    def __init__(self):
        super().__init__()
        self.teacher = nn.Sequential(Stack(), nn.Dropout(0.5)).eval()

    def forward(self, x):
        with torch.no_grad():
            hint = self.teacher(x)
        return super().forward(x) + hint


class Aliased(Stack):
    """Reads its blocks' weights outside their calls, through a plain list."""

    def __init__(self):
        super().__init__()
        self.gates = [block.outer.bias for block in self.blocks]

    def forward(self, x):
        return super().forward(x) * sum(gate.mean() for gate in self.gates).exp()


class Peeking(nn.Module):
    """A language model that reads the next token. Two layers that start at zero hide that."""

    def __init__(self, vocab_size):
        super().__init__()
        self.embed = nn.Embedding(vocab_size, 8)
        self.mix = nn.Linear(8, 8, bias=False)
        self.head = nn.Linear(8, vocab_size, bias=False)
        nn.init.zeros_(self.mix.weight)
        nn.init.zeros_(self.head.weight)

    def forward(self, input_ids):
        hidden = self.embed(input_ids)
        return self.head(hidden + self.mix(hidden.roll(-1, dims=1)))
