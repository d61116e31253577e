"""How a semi-sparse layer trains."""

from dataclasses import dataclass
from typing import Any

from thinly._checks import check_choice
from thinly._two_four import ALGORITHMS


@dataclass(frozen=True)
class Recipe:
    """The choices that change what a semi-sparse layer computes.

    Attributes:
        algorithm: How each 4x4 tile is ranked: "magnitude", "signed" or "causal". On a layer's
            input "magnitude" ranks each token alone, and "tiled" ranks magnitudes in tiles.
        weight_grad: "dense", or "mvue" to sample two of every four tokens, at random and without
            bias, so that the weight gradient is a sparse product too.
        fp8: Whether products round their operands to FP8 (e4m3), with a scale for each matrix in
            training mode and for each token in eval mode.
        operand: What is 2:4: the "weights", the hidden "activations" of MLPs, or "none".
    """

    algorithm: str = "magnitude"
    weight_grad: str = "dense"
    fp8: bool = False
    operand: str = "weights"

    # Stored, because a layer asks on every call: the number of the rule on tiles, and whether it
    # is 2:4 weights with neither MVUE nor FP8.
    _rule = 0
    _is_plain = True

    def __post_init__(self) -> None:
        check_choice("Recipe", "algorithm", self.algorithm, (*ALGORITHMS, "tiled"))
        check_choice("Recipe", "weight_grad", self.weight_grad, ("dense", "mvue"))
        check_choice("Recipe", "operand", self.operand, ("weights", "activations", "none"))
        if not isinstance(self.fp8, bool):
            raise TypeError(f"Recipe: fp8 is {self.fp8!r}; use True or False")
        if self.operand == "activations" and self.algorithm != "magnitude":
            raise ValueError(
                "Recipe: operand='activations' keeps each token's largest magnitudes, "
                f"so it cannot take the algorithm {self.algorithm!r}; leave that at its default"
            )
        rule = "magnitude" if self.algorithm == "tiled" else self.algorithm
        object.__setattr__(self, "_rule", ALGORITHMS[rule])
        is_plain = (self.operand, self.weight_grad, self.fp8) == ("weights", "dense", False)
        object.__setattr__(self, "_is_plain", is_plain)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: value for name, value in state.items() if name[0] != "_"})
        self.__post_init__()


def resolve_recipe(who: str, recipe: Recipe | None) -> Recipe:
    if recipe is None:
        return Recipe()
    if not isinstance(recipe, Recipe):
        raise TypeError(f"{who}: recipe is {recipe!r}; pass a thinly.Recipe(...) or None")
    return recipe
