"""From a CSV log of a controller in service to a better policy, certified and exported, with no simulator."""

import csv
from statistics import NormalDist

import numpy as np

import surefoot as sf

DITHER = 0.25  # the standard deviation of the noise that the plant adds to the valve's setting


def set_valve(obs):
    """The controller in service. It holds the temperature, and ignores the level."""
    temperature, _ = obs
    return [0.03 * (80 - temperature)]


def write_plant_log(path, batch_count=2000):
    """Stands in for the plant's historian. Surefoot sees only the file."""
    rng, noise = np.random.default_rng(0), NormalDist(0, DITHER)
    with open(path, "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["batch", "temperature", "level", "valve", "profit", "wear", "p"])
        for batch in range(batch_count):
            temperature, level = rng.normal(80, 4), rng.uniform(0, 2)
            for _ in range(rng.integers(3, 7)):
                dither = rng.normal(0, DITHER)
                valve = set_valve([temperature, level])[0] + dither
                next_temperature = temperature + 8 * valve - 2 * (level - 1) + rng.normal(0, 0.5)
                profit = 10 - abs(next_temperature - 80)
                writer.writerow([batch, temperature, level, valve, profit, abs(valve), noise.pdf(dither)])
                temperature = next_temperature


write_plant_log("log.csv")
data = sf.Dataset.read(
    "log.csv",
    observations=["temperature", "level"],
    actions=["valve"],
    reward="profit",
    costs=["wear"],
    episode="batch",
    probability="p",
)
result = sf.cpi(data, start_policy=set_valve, limits={"wear": 1.3}, out="runs/from-log")
print(result.headline, result.reason or "", *result.guarantees.notes, sep="\n")
if result.updates:
    print("Exported to", sf.export(result, "runs/from-log/policy.c"))
