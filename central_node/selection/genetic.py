"""The genetic solver for learning efficiency: a bit per subnode, roulette, single-point crossover and mutation."""

import numpy as np
from numpy.typing import NDArray

from cellfed_core.config.schema.radio import Selection
from cellfed_core.errors import CellfedError
from central_node.selection.candidates import Floats, Indices

MAX_SUBNODES = 1000
MAX_STALLED_GENERATIONS = 100
FITNESS_EXPONENT = 8
Population = NDArray[np.bool_]


def require_gene_count(gene_count: int) -> None:
    """Raise `CellfedError` if `gene_count` exceeds `MAX_SUBNODES`."""
    if gene_count > MAX_SUBNODES:
        raise CellfedError(
            f"selection.solver = 'genetic' takes at most {MAX_SUBNODES} subnodes, not {gene_count}; use 'exact'"
        )


def solve_genetically(
    utility: Floats, time_s: Floats, limit: int, settings: Selection, rng: np.random.Generator
) -> Indices:
    """Return at most `limit` indices that approximately maximize the learning efficiency of `utility` and `time_s`."""
    population_size, gene_count = settings.population, len(utility)
    require_gene_count(gene_count)
    # With the genes sorted by `time_s`, a single crossover can remove all stragglers.
    time_order = np.argsort(time_s, kind="stable")
    utility, time_s, loci = utility[time_order], time_s[time_order], np.arange(gene_count)
    population = loci <= rng.integers(gene_count, size=(population_size, 1))
    best_fitness, stalled_generations = 0.0, 0
    for _ in range(settings.generations):
        _repair_population(population, limit, rng)
        fitness = np.sqrt((population * utility).sum(axis=1)) / (population * time_s).max(axis=1)
        fittest = population[np.argmax(fitness)]
        if fitness.max() > best_fitness * (1 + settings.min_growth):
            best_fitness, stalled_generations = fitness.max(), 0
        elif (stalled_generations := stalled_generations + 1) >= MAX_STALLED_GENERATIONS:
            break
        # Raw fitness values differ by a few percent, which would make roulette selection nearly uniform.
        roulette_weights = (fitness / fitness.max()) ** FITNESS_EXPONENT if best_fitness else np.ones(population_size)
        probabilities = roulette_weights / roulette_weights.sum()
        first_parents, second_parents = population[rng.choice(population_size, (2, population_size), p=probabilities)]
        crossover_points = rng.integers(gene_count + 1, size=(population_size, 1))
        population = np.where(loci < crossover_points, first_parents, second_parents)
        population ^= rng.random((population_size, gene_count)) < 1 / gene_count
        population[0] = fittest
    return time_order[np.flatnonzero(fittest)]


def _repair_population(population: Population, limit: int, rng: np.random.Generator) -> None:
    """Clear random genes of individuals with more than `limit` subnodes, and give empty ones the fastest subnode."""
    is_over_limit = population.sum(axis=1) > limit
    random_keys = rng.random((is_over_limit.sum(), population.shape[1])) + population[is_over_limit]
    population[is_over_limit] = random_keys >= np.partition(random_keys, -limit, axis=1)[:, [-limit]]
    population[~population.any(axis=1), 0] = True
