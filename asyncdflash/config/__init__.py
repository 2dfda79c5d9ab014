"""The config: its keys (`schema`), and how files and flags become one (`load`)."""

from asyncdflash.config.load import dump_config, load_config
from asyncdflash.config.schema import (
    CacheConfig,
    Config,
    DataConfig,
    GenerateConfig,
    TargetConfig,
    TrainConfig,
)

__all__ = [
    "CacheConfig",
    "Config",
    "DataConfig",
    "GenerateConfig",
    "TargetConfig",
    "TrainConfig",
    "dump_config",
    "load_config",
]
