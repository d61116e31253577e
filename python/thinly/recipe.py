"""How a semi-sparse layer trains."""

from dataclasses import dataclass

from thinly._checks import check_choice
from thinly.ops._two_four_native import ALGORITHMS


@dataclass(frozen=True)
class Recipe:
    """The choices that change what a semi-sparse layer computes.

    Attributes:
        algorithm: How each 4x4 tile is ranked: "magnitude", "signed" or "causal".
    """

    algorithm: str = "magnitude"

    def __post_init__(self) -> None:
        check_choice("Recipe", "algorithm", self.algorithm, ALGORITHMS)


def resolve_recipe(who: str, recipe: Recipe | None) -> Recipe:
    if recipe is None:
        return Recipe()
    if not isinstance(recipe, Recipe):
        raise TypeError(f"{who}: recipe is {recipe!r}; pass a thinly.Recipe(...) or None")
    return recipe
