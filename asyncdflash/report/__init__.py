"""The `report` command's work: one HTML page about runs, with no script and nothing to fetch."""

from asyncdflash.report.comparison import Compared, write_comparison
from asyncdflash.report.page import Reported, write_report

__all__ = ["Compared", "Reported", "write_comparison", "write_report"]
