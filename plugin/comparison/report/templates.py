"""What both pages of a comparison are given, so that they cannot disagree."""

from typing import Any

from lightning_wgt.comparison import results
from lightning_wgt.comparison.report import answer, findings
from lightning_wgt.pages.rendering import rendered


def filled(name: str, outcome: dict[str, Any], **values: Any) -> str:
    verdicts, rows = findings.of_each_arm(outcome), results.rows(outcome)
    return rendered(
        __package__ or "",
        name,
        outcome=outcome,
        data=outcome["data"],
        task=results.task_in(outcome),
        rows=rows,
        warnings=answer.warnings(outcome),
        answer=answer.answer(outcome, findings.copying(outcome)),
        measure=results.measure_of(rows),
        verdicts=verdicts,
        doubts=findings.doubts(outcome),
        questions=[text for key, text in findings.QUESTIONS.items() if any(getattr(own, key) for _, own in verdicts)],
        meanings={word: text for word, text in findings.MEANINGS.items() if any(word in own for _, own in verdicts)},
        **values,
    )
