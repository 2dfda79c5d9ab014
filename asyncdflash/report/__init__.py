"""The `report` command's work: one HTML page about runs, with no script and nothing to fetch."""

from asyncdflash.report.page import Compared, Reported, write_comparison, write_report

__all__ = ["Compared", "Reported", "write_comparison", "write_report"]
