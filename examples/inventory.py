"""Inventory control as an env of your own, compiled: rlpipe train examples/inventory.py

A shop orders up to 12 units a day, which arrive some days later. Demand is random, and higher at weekends. The class is
an ordinary Gymnasium env, so `env.type=serial` runs it in Python, where a debugger works.
"""

import gymnasium as gym
import numpy as np


class Inventory(gym.Env):
    def __init__(self, lead_time=3, mean_demand=5.0, price=2.0, unit_cost=1.0, holding_cost=0.1, capacity=40):
        self.lead_time, self.mean_demand, self.capacity = lead_time, mean_demand, capacity
        self.price, self.unit_cost, self.holding_cost = price, unit_cost, holding_cost
        # The stock, the orders under way, and the day of the week.
        self.observation_space = gym.spaces.Box(0, 4, (1 + lead_time + 7,), np.float32)
        self.action_space = gym.spaces.Discrete(13)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock = self.np_random.integers(0, 20)
        self.under_way = np.zeros(self.lead_time, np.int64)
        self.weekday = self.np_random.integers(0, 7)
        return self.observe(), {}

    def step(self, action):
        self.stock = min(self.stock + self.under_way[0], self.capacity)
        for day in range(self.lead_time - 1):
            self.under_way[day] = self.under_way[day + 1]
        self.under_way[-1] = action
        demand = self.np_random.poisson(self.mean_demand * (2.0 if self.weekday >= 5 else 0.6))
        sold = min(demand, self.stock)
        self.stock -= sold
        self.weekday = (self.weekday + 1) % 7
        profit = self.price * sold - self.unit_cost * action - self.holding_cost * self.stock
        return self.observe(), profit, False, False, {}

    def observe(self):
        obs = np.zeros(1 + self.lead_time + 7, np.float32)
        obs[0] = self.stock / 10
        for day in range(self.lead_time):
            obs[1 + day] = self.under_way[day] / 10
        obs[1 + self.lead_time + self.weekday] = 1
        return obs


config = dict(
    max_env_step=2_000_000,
    env=dict(id=Inventory, type="batched", num_envs=64, max_episode_steps=100),
    eval=dict(every=500_000, episodes=200),
    policy=dict(
        type="ppo",
        gamma=0.97,
        connectors=dict(learner=["normalize_rewards"]),
        collect=dict(n_sample=64 * 64),
        learn=dict(lr=dict(start=2e-3, end=0), batch_size=512, epochs=3),
    ),
)
