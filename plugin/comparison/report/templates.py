"""Filling the pages' templates. Whatever is put in is escaped, so a class's name stays text."""

import base64
from typing import Any

import jinja2

from lightning_wgt.comparison import results
from lightning_wgt.comparison.report import answer, findings
from lightning_wgt.privacy.spending import rounded_up


def rendered(name: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lightning_wgt.comparison.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=results.number,
        rounded_up=rounded_up,
        png=lambda content: "data:image/png;base64," + base64.b64encode(content).decode(),
    )
    return environment.get_template(name).render(**values)


def filled(name: str, outcome: dict[str, Any], **values: Any) -> str:
    """Both pages of a comparison get the answer and the verdicts from here, so that they cannot disagree."""
    verdicts = findings.of_each_arm(outcome)
    return rendered(
        name,
        outcome=outcome,
        data=outcome["data"],
        task=results.task_in(outcome),
        rows=results.rows(outcome),
        warnings=answer.warnings(outcome),
        answer=answer.answer(outcome, findings.copying(outcome)),
        measure=answer.measure_of(results.rows(outcome))[0],
        verdicts=verdicts,
        questions=[text for key, text in findings.QUESTIONS.items() if any(getattr(own, key) for _, own in verdicts)],
        meanings={word: text for word, text in findings.MEANINGS.items() if any(word in own for _, own in verdicts)},
        **values,
    )
