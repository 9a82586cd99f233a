"""A commercial building with solar panels and a battery, over a random week of a measured year.

The reward is the saving on the bill, in euros. The grid supplies over 170 kW in at most 4% of the hours.

pip install building-energy-storage-simulation==0.9.0 "setuptools<81"
"""

import gymnasium as gym
import numpy as np
from building_energy_storage_simulation import BuildingSimulation, Environment

import surefoot as sf

CONTRACT_KW, CAPACITY_KWH, POWER_KW, FORECAST_HOURS = 170, 400, 100, 8
LIMITS = {"overload": sf.Limit(0.04, "step")}
GAIN_GRID = {"buy_ratio": [0.7, 0.8, 0.9, 1], "sell_ratio": [1, 1.05, 1.15, 1.3], "reserve": [0, 0.5, 1]}


class OverloadCost(gym.Wrapper):
    def step(self, action):
        simulation = self.unwrapped.building_simulation
        hour = simulation.start_index + simulation.step_count
        net_load = simulation.electricity_load_profile[hour] - simulation.solar_generation_profile[hour]
        obs, _, terminated, truncated, info = self.env.step(action)
        supply = info["electricity_consumption"]
        saving = (max(net_load, 0) - supply) * info["electricity_price"] / 100
        return obs, saving, terminated, truncated, {"overload": float(supply > CONTRACT_KW)}


def make_env():
    simulation = BuildingSimulation(battery_capacity=CAPACITY_KWH, max_battery_charge_per_timestep=POWER_KW)
    return OverloadCost(Environment(simulation, 168, FORECAST_HOURS, randomize_start_time_step=True))


def baseline_policy(obs, buy_ratio=0.9, sell_ratio=1, reserve=1):
    """Self-consumption and peak shaving, with arbitrage against the mean forecast price.

    `reserve` is the fraction of the forecast excess over the contract that arbitrage leaves in the battery.
    """
    charge, (load, solar, price) = obs[0], obs[1:].reshape(3, FORECAST_HOURS)
    net_load = load - solar
    headroom = CONTRACT_KW - 1 - net_load
    surplus = charge - reserve * np.maximum(-headroom[1:], 0).sum()
    power = max(-net_load[0], 0)
    if surplus < 0 or price[0] < buy_ratio * price.mean():
        power = POWER_KW
    elif net_load[0] > 0 and price[0] > sell_ratio * price.mean():
        power = -min(net_load[0], surplus)
    return np.float32([np.clip(min(power, headroom[0]) / POWER_KW, -1, 1)])
