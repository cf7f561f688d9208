"""The kinds of object that people hand to torch.distributed.checkpoint."""

import torch
from torch import nn


def layers(names, seed=0, width=4):
    """Each layer's values depend on its name and the seed alone, whatever stage it is in."""
    model = nn.ModuleDict({name: nn.Linear(width, width) for name in names})
    for name, layer in model.items():
        generator = torch.Generator().manual_seed(seed * 1000 + sum(name.encode()))
        for parameter in layer.parameters():
            parameter.data.normal_(generator=generator)
    return model


class Wrapper:
    """Loads leniently, and counts on the checkpointer to check the keys."""

    def __init__(self, model):
        self.model = model

    def state_dict(self):
        return self.model.state_dict()

    def load_state_dict(self, state):
        self.keys = list(state)
        self.model.load_state_dict(state, strict=False)


class StrictWrapper(Wrapper):
    def load_state_dict(self, state):
        self.model.load_state_dict(state)


class CachingWrapper(Wrapper):
    """Takes its state dict once, as a plain dict, and keeps its modules in a list."""

    def __init__(self, model):
        self.parts, self.cache = [model], dict(model.state_dict())

    def state_dict(self):
        return self.cache

    def load_state_dict(self, state):
        self.parts[0].load_state_dict(state, strict=False)


class CopyingWrapper(Wrapper):
    """Gives copies, as one does that offloads or gathers."""

    def state_dict(self):
        return {key: value.clone() for key, value in self.model.state_dict().items()}


class AppState:
    """A model and its optimizer in one object, as in the tutorial of DCP."""

    def __init__(self, model, optimizer, **options):
        from torch.distributed.checkpoint.state_dict import StateDictOptions

        self.model, self.optimizer, self.options = model, optimizer, StateDictOptions(**options)

    def state_dict(self):
        from torch.distributed.checkpoint.state_dict import get_state_dict

        model, optim = get_state_dict(self.model, self.optimizer, options=self.options)
        return {"model": model, "optim": optim}

    def load_state_dict(self, state):
        from torch.distributed.checkpoint.state_dict import set_state_dict

        states = {"model_state_dict": state["model"], "optim_state_dict": state["optim"]}
        set_state_dict(self.model, self.optimizer, **states, options=self.options)
