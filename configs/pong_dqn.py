"""Double DQN on Atari Pong from pixels, 10M steps. Needs the extra `atari`."""

config = dict(
    max_env_step=10_000_000,
    threads=2,
    # ale-py's vector env does the wrapper's work. With the wrapper named, any other env.type plays the same game.
    env=dict(id="ALE/Pong-v5", type="batched", kwargs=dict(frameskip=1), wrappers=["pipeline.envs.atari:preprocess"]),
    policy=dict(
        type="dqn",
        reward_clip=1,
        random_collect_size=10_000,
        eps=dict(end=0.01),
        model=dict(hidden_sizes=[]),
        learn=dict(lr=1e-4, batch_size=32, target_update_every=250),
    ),
    eval=dict(every=500_000, episodes=8, max_episode_steps=108_100),  # In frames; the emulator stops at 108,000.
)
