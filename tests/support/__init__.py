"""What the tests share: tiny envs, brief configs, and ways to run and launch them."""
