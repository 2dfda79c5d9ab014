"""This package defines the config's keys (`schema`), and reads files and flags (`load`)."""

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
