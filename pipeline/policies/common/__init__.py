"""The machinery behind `Policy`, which no algorithm needs to import."""
