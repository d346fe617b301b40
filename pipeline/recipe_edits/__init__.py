"""Carries out the config key `middleware`, which inserts steps into a recipe or replaces some."""
