"""Users' optimisers, each with a habit that a trainer could get wrong."""

import collections
import itertools
import random

import numpy as np
import torch
import torch.distributed as dist
from torch.optim import Optimizer

HERE = __name__


def with_gradients(optimizer):
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None:
                yield group, parameter


class Plain(Optimizer):
    def __init__(self, params, lr, weight_decay=0.0):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure=None):
        for group, parameter in with_gradients(self):
            parameter.sub_(group["lr"] * self.direction(parameter, self.state[parameter]))

    def direction(self, parameter, state):
        return parameter.grad


class Average:
    def __init__(self):
        self.value = 0.0


class Hoarder(Plain):
    """Keeps state of every kind in every place, and all of it reaches the weights."""

    def __init__(self, params, lr, weight_decay=0.0):
        super().__init__(params, lr, weight_decay)
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        self.calls = 0
        self.average = Average()
        self.squash = torch.tanh
        self.generator = torch.Generator().manual_seed(1)
        self.numpy_generator = np.random.default_rng(2)
        self.visits = {id(parameter): 0 for parameter in parameters}
        self.counts = torch.zeros(len(parameters), dtype=torch.int64)
        self.state["shared"] = {"history": collections.deque(maxlen=3), "lowest": float("inf")}
        for index, parameter in enumerate(parameters):
            # The count is a view of `counts`, and `weights` is the parameter's own memory.
            self.state[parameter] = {"start": parameter.detach().clone(), "count": self.counts[index], "last": None}
            self.state[parameter]["weights"] = parameter.data.view(-1)[1:]

    def step(self, closure=None):
        self.calls += 1
        self.average.value = 0.5 * self.average.value + 0.1
        self.state["shared"]["history"].append(np.float32(self.calls))
        self.state["shared"]["lowest"] = min(self.state["shared"]["lowest"], self.calls)
        for group in self.param_groups:
            group["k"] = group.get("k", 0) + 1
        super().step()

    def direction(self, parameter, state):
        state["count"] += 1
        self.visits[id(parameter)] += 1
        nested = state.setdefault("nested", {"mode": "warm", 7: [(1, 2.5)], "empty": torch.zeros(0, 3)})
        nested["fine"] = nested.get("fine", 0) + parameter.grad.double().t() / 3
        nested["coarse"] = nested.get("coarse", 0) + parameter.grad.bfloat16().sign()
        nested["ever"] = nested.get("ever", False) | (parameter.grad > 0)
        last = parameter.grad if state["last"] is None else state["last"]
        # This keeps the gradient itself, which a plain loop never overwrites.
        state["last"] = parameter.grad
        state["weights"].mul_(0.999)
        shared = self.state["shared"]
        numbers = [
            self.calls + self.average.value + self.param_groups[0]["k"] + self.visits[id(parameter)],
            int(self.counts.sum()) / 10 + float(sum(shared["history"])) + shared["lowest"] + nested[7][0][1],
            torch.rand((), generator=self.generator).item() + self.numpy_generator.random() + len(nested["mode"]),
        ]
        drift = 0.1 * nested["fine"].t().float() + parameter - state["start"]
        return self.squash(parameter.grad + 0.5 * last + drift) * (1 + 0.01 * sum(numbers))


class Lookahead(Optimizer):
    """Wraps another optimiser and shares its groups, without calling torch's constructor."""

    def __init__(self, base):
        self.base = base
        self.param_groups = base.param_groups
        self.defaults = base.defaults
        self.state = collections.defaultdict(dict)
        self.slow = {
            parameter: parameter.detach().clone() for group in base.param_groups for parameter in group["params"]
        }
        self.steps = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.base.step()
        self.steps += 1
        if self.steps % 3 == 0:
            for parameter, slow in self.slow.items():
                parameter.copy_(slow.lerp_(parameter, 0.5))


def lookahead(params, lr, momentum=0.5):
    return Lookahead(torch.optim.SGD(params, lr, momentum=momentum))


class Noisy(Plain):
    def direction(self, parameter, state):
        return parameter.grad + 0.1 * (torch.randn_like(parameter) + random.random() + np.random.rand())


class Unruly(Plain):
    def direction(self, parameter, state):
        return parameter.grad + np.random.default_rng().random()


class Vandal(Plain):
    """Takes the steps of plain SGD, and then ruins the gradients in three ways."""

    def step(self, closure=None):
        super().step()
        for index, (_, parameter) in enumerate(list(with_gradients(self))):
            parameter.grad.fill_(torch.nan)
            if index % 3 == 0:
                parameter.grad = None
            elif index % 3 == 1:
                parameter.grad.data = torch.ones_like(parameter)


class Unstorable(Plain):
    def direction(self, parameter, state):
        state["projector"] = Average()
        return parameter.grad


class UnstorableAtOnce(Plain):
    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.counter = itertools.count()


class Unseeded(Plain):
    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.generator = np.random.default_rng()


class FailsOnRankOne(Plain):
    def direction(self, parameter, state):
        state["steps"] = state.get("steps", 0) + 1
        if state["steps"] == 3 and dist.get_rank() == 1:
            raise KeyError("a bug in the optimiser")
        return parameter.grad


class Poisoned(Plain):
    def direction(self, parameter, state):
        state["nested"] = [{"unused": parameter.grad * torch.nan}]
        return parameter.grad


class ScheduleFree(Plain):
    def train(self):
        pass

    def eval(self):
        pass


def slower_biases(params, lr):
    groups = [
        {"params": [parameter for parameter in params if parameter.ndim > 1]},
        {"params": [parameter for parameter in params if parameter.ndim == 1], "lr": lr / 10},
    ]
    return torch.optim.SGD(groups, lr)


def only_matrices(params, lr):
    return torch.optim.SGD([parameter for parameter in params if parameter.ndim > 1], lr)


def passes_on(params, **arguments):
    return torch.optim.Adam(params, **arguments)


def swallows(params, lr, momentum=0.0, **ignored):
    return torch.optim.SGD(params, lr, momentum=momentum)


def fixed_rate(params):
    return torch.optim.SGD(params, 0.5)


def returns_nothing(params, lr):
    torch.optim.SGD(params, lr)
