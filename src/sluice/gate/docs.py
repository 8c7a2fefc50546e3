"""Data Docs as one page that works offline.

Great Expectations' own page frame loads scripts and fonts from CDNs. Its sections need neither, so they go
into a frame whose content policy allows nothing but the style sheet.
"""

from collections.abc import Sequence

from great_expectations.render.renderer import ValidationResultsPageRenderer
from great_expectations.render.view import DefaultJinjaSectionView

from sluice.gate.validation import Validation

_FRAME = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Data Docs: {title}</title>
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem }}
h2 {{ border-bottom: 2px solid; margin-top: 3rem }}
h5 {{ font-size: 1rem; margin: 1rem 0 .25rem }}
table {{ border-collapse: collapse; width: 100% }}
th, td {{ border-top: 1px solid #ccc; padding: .25rem .5rem; text-align: left; vertical-align: top }}
.badge {{ background: #e6e9ed; border-radius: 3px; padding: 0 .3rem }}
.text-success::before {{ content: "passed"; color: #176b36; font-style: normal }}
.text-danger::before, .text-warning::before {{ content: "FAILED"; color: #b3261e; font-style: normal }}
</style></head>
<body><h1>Data Docs: {title}</h1>
{body}
</body></html>
"""


def render(title: str, validations: Sequence[Validation]) -> str:
    view, parts = DefaultJinjaSectionView(), []
    for validation in validations:
        parts.append(f"<h2>{validation.suite.name}</h2>")
        document = ValidationResultsPageRenderer().render(validation.result)
        # The first section is an overview of the Great Expectations project, of which there is none.
        for index, section in enumerate(document.sections[1:], start=len(parts)):
            parts.append(view.render({"section": section.to_json_dict(), "section_loop": {"index": index}}))
    return _FRAME.format(title=title, body="\n".join(parts))
