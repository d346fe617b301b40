"""The config keys that all algorithms have which learn from a dataset."""

from pipeline.config.schema.common import CollectSettings, ConfigSchema, Family, PolicySettings
from pipeline.config.schema.fields import ImportPath, PathOrFunction, Size
from pipeline.config.schema.learning import LearnSettings, ModelSettings


class OfflineSettings(PolicySettings):
    """The keys of `policy` for an algorithm that learns from batches of a dataset."""

    family = Family.OFFLINE

    class Model(ModelSettings):
        hidden_sizes: list[Size] = [256, 256]
        recurrent: None = None

    class Collect(CollectSettings):
        pass

    class Learn(LearnSettings):
        pass


class OfflineConfig(ConfigSchema):
    family = Family.OFFLINE

    recipe: ImportPath = "middleware.recipes:offline"
    dataset: PathOrFunction | None = None
    """[what to learn from](offline.md), in place of replay and collection; each update counts as an env step"""
