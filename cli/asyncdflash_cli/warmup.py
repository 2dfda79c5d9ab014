"""The `warmup` command."""

from asyncdflash_cli.options import ConfigFile, Json, Settings, Target, print_result


def command(
    config_file: ConfigFile = None,
    target: Target = None,
    settings: Settings = None,
    as_json: Json = False,
) -> None:
    """Compile all that train will run, and store it. Needs only the target's config.json.

    \b
    Example:
      asyncdflash warmup --target Qwen/Qwen3-8B
    """
    from asyncdflash.config import load_config

    config = load_config(config_file, settings or [], {"target.model": target})

    from asyncdflash.warmup import warmup

    done = warmup(config)
    text = f"cache {done.cache}: bundle {done.key}, {done.graphs} graphs, {done.seconds:.1f} s"
    print_result(done, text, as_json)
