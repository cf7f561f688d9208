"""A small tensor subclass: integer codes, a scale for each row, and a context."""

import dataclasses
import enum

import torch


class Rounding(enum.Enum):
    NEAREST = 1
    DOWN = 2


@dataclasses.dataclass(frozen=True)
class Recipe:
    rounding: Rounding = Rounding.NEAREST
    offset: float = 0.0


class Rows(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scale, recipe):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, device=codes.device)

    def __init__(self, codes, scale, recipe):
        self.codes, self.scale, self.recipe = codes, scale, recipe

    @classmethod
    def random(cls, rows, columns, offset=0.0):
        codes = torch.randint(100, (rows, columns), dtype=torch.int8)
        return cls(codes, torch.rand(rows, 1), Recipe(offset=offset))

    def plain(self):
        return self.codes * self.scale + self.recipe.offset

    def __tensor_flatten__(self):
        return ["codes", "scale"], self.recipe

    @staticmethod
    def __tensor_unflatten__(inner, recipe, size, stride):
        return Rows(inner["codes"], inner["scale"], recipe)

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        self = args[0]
        if func not in (torch.ops.aten.detach.default, torch.ops.aten.view.default):
            raise NotImplementedError(func)
        return Rows(self.codes, self.scale, self.recipe)

    def __repr__(self):
        return f"Rows({self.plain()})"
