"""The `doctor` command."""

import typer

from asyncdflash.base.errors import first_line
from asyncdflash_cli.options import Json, Target, print_result


def command(target: Target = None, as_json: Json = False) -> None:
    """Check that this machine can train, with no network or weights.

    It ends with a few compiled steps on every GPU, or else on the CPU, and holds their numbers
    against plain PyTorch's on the CPU. With --target, it also checks that a run on that model fits.
    The status is 1 if a check fails.

    \b
    Example:
      asyncdflash doctor --target Qwen/Qwen3-8B
    """
    from asyncdflash.doctor.check import Check
    from asyncdflash.doctor.versions import check_versions

    checks = [check_versions()]
    try:
        from asyncdflash.doctor.examine import examine
    except Exception as error:
        cure = "Install asyncdflash again, in a new virtual environment"
        detail = f"a library does not load ({first_line(error)}). {cure}"
        checks.append(Check("imports", "failed", detail))
    else:
        checks += examine(target)
    width = max(len(check.name) for check in checks)
    lines = [f"{check.status:<8} {check.name:<{width}}  {check.detail}" for check in checks]
    print_result({"checks": checks}, "\n".join(lines), as_json)
    raise typer.Exit(int(any(check.status == "failed" for check in checks)))
