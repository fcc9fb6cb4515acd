"""Results in a notebook."""

from ai_quant.report.report import Report

result_html = Report.html
