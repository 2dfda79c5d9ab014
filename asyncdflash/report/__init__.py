"""The `report` command's work: one HTML page about a run, with no script and nothing to fetch."""

from asyncdflash.report.page import Reported, write_report

__all__ = ["Reported", "write_report"]
