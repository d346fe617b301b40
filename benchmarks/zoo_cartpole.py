"""Stable-Baselines3 with its Zoo's PPO settings for CartPole. Takes the seed, and a return to stop at."""

import sys

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_vec_env

if __name__ == "__main__":
    seed, stop_value = int(sys.argv[1]), float(sys.argv[2])
    torch.set_num_threads(1)  # Its quickest setting for networks this small.
    model = PPO(
        "MlpPolicy", make_vec_env("CartPole-v1", 8), n_steps=32, batch_size=256, n_epochs=20, gamma=0.98,
        gae_lambda=0.8, learning_rate=lambda left: 1e-3 * left, clip_range=lambda left: 0.2 * left,
        seed=seed, device="cpu",
    )  # fmt: skip
    evaluation = EvalCallback(
        make_vec_env("CartPole-v1", 10, seed=1_000 + seed), StopTrainingOnRewardThreshold(stop_value),
        n_eval_episodes=10, eval_freq=10_000 // 8, verbose=0,
    )  # fmt: skip
    model.learn(100_000, evaluation).save("model")
    print(model.num_timesteps, evaluation.last_mean_reward)
