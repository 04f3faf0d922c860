"""Fit the costs behind the default tilings to a result of the packed check, and write them to cards.json."""

import argparse
import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from bridge.files import replacing
from bridge.targets.cuda.product.costs import CARDS, Card, cycles
from bridge.targets.cuda.product.tiling import ProductShape, Tiling

Measured = tuple[ProductShape, list[Tiling], np.ndarray]
"""With the seconds of each tiling."""
_FACTORS = (4, 2, 1.4, 1.15, 1.05)
_MOST_ROUNDS = 8


def _predicted(card: Card, product: Measured) -> np.ndarray:
    return np.array([cycles(product[0], tiling, card) for tiling in product[1]])


def regret(card: Card, products: list[Measured]) -> float:
    """The time of the model's choice over that of the best tiling, as a geometric mean."""
    ratios = [each[2][_predicted(card, each).argmin()] / each[2].min() for each in products]
    return float(np.exp(np.log(ratios).mean()))


def _error(card: Card, products: list[Measured], launch: float) -> float:
    """Only the order of one product's tilings matters, and most among its fastest."""
    total = 0.0
    for each in products:
        weights, errors = (each[2].min() / each[2]) ** 2, np.log((_predicted(card, each) + launch) / each[2])
        total += np.average((errors - np.average(errors, weights=weights)) ** 2, weights=weights)
    return total


def fitted(card: Card, products: list[Measured]) -> Card:
    """By changing one cost at a time, in ever smaller steps. The last is that of a launch, which no tiling changes."""
    names = [name for name, _ in card.costs]

    def with_costs(costs: list[float]) -> Card:
        return dataclasses.replace(card, costs=tuple(zip(names, costs[:-1], strict=True)))

    best = [*(cost for _, cost in card.costs), 5000.0]
    least = _error(card, products, best[-1])
    for factor in _FACTORS:
        for _ in range(_MOST_ROUNDS):
            before = least
            for at, change in ((at, change) for at in range(len(best)) for change in (factor, 1 / factor)):
                tried = [*best[:at], float(f"{best[at] * change:.3g}"), *best[at + 1 :]]
                if (error := _error(with_costs(tried), products, tried[-1])) < least:
                    best, least = tried, error
            if least == before:
                break
    return with_costs(best)


def refit(result: dict[str, Any], cards: Path) -> str:
    found = result["card"]
    # The model knows nothing of the scaling in a product with blocks.
    products = [
        (
            ProductShape(**step["shape"]),
            [Tiling(**each) for each in step["tilings"]],
            np.array(step["seconds"]),
        )
        for step in result.values()
        if step.get("shape") and not step["shape"]["is_scaled"]
    ]
    if not products:
        sys.exit("error: the result has no timed tilings. Run the check with --part 2.")
    if (packed := products[0][0].arch) != found["arch"]:
        sys.exit(f"error: the check was for sm_{packed}. Pack it again with --arch sm_{found['arch']}.")
    facts = {name: found[name] for name in ("name", "multiprocessors", "shared_memory", "threads")}
    old = dataclasses.replace(Card.of(found["arch"]), is_measured=True, **facts)
    new = min(fitted(old, products), old, key=lambda card: regret(card, products))
    known = json.loads(cards.read_text()) | {str(found["arch"]): vars(new) | {"costs": dict(new.costs)}}
    with replacing(cards) as file:
        file.write(f"{json.dumps(known, indent=1)}\n".encode())
    return (
        f"On {len(products)} products, the default tiling took {regret(old, products):.3f} times the best one's "
        f"time, and now takes {regret(new, products):.3f}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.refit", description=__doc__)
    parser.add_argument("result", type=Path, help="the check's result.json")
    print(refit(json.loads(parser.parse_args().result.read_text()), CARDS))
