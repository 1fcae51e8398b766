"""A classifier's figures, from each row's true and predicted label: macro-F1, and a table by label."""

from collections import Counter
from statistics import fmean
from typing import NamedTuple

SHOWN_LABELS, SHOWN_CONFUSIONS, SHOWN_CHARACTERS = 30, 5, 40

Confusions = Counter[tuple[str, str]]  # the rows with each (true, predicted) pair of labels


class LabelScore(NamedTuple):
    precision: float
    recall: float
    f1: float
    rows: int  # whose true label it is


def label_scores(confusions: Confusions) -> dict[str, LabelScore]:
    """As scikit-learn counts: every label that is true or predicted anywhere, with 0 for a share of nothing."""
    true, predicted = Counter[str](), Counter[str]()
    for (truth, prediction), count in confusions.items():
        true[truth] += count
        predicted[prediction] += count
    scores = {}
    for label in true | predicted:
        right = confusions[label, label]
        f1 = 2 * right / (true[label] + predicted[label])
        scores[label] = LabelScore(right / max(1, predicted[label]), right / max(1, true[label]), f1, true[label])
    return scores


def macro_f1(confusions: Confusions) -> float:
    return fmean(score.f1 for score in label_scores(confusions).values())


def shown(label: str) -> str:
    return repr(label if len(label) <= SHOWN_CHARACTERS else label[:SHOWN_CHARACTERS] + "...")


def label_table(confusions: Confusions) -> str:
    scores = label_scores(confusions)
    labels = sorted((label for label in scores if scores[label].rows), key=lambda label: (-scores[label].rows, label))
    width = max(len("label"), *(len(shown(label)) for label in labels[:SHOWN_LABELS]))
    lines = [f"{'label':<{width}}  precision  recall     f1    rows"]
    for label in labels[:SHOWN_LABELS]:
        precision, recall, f1, rows = scores[label]
        lines.append(f"{shown(label):<{width}}  {precision:9.3f}  {recall:6.3f}  {f1:5.3f}  {rows:6,}")
    if len(labels) > SHOWN_LABELS:
        lines.append(f"and {len(labels) - SHOWN_LABELS:,} rarer labels")
    if invented := len(scores) - len(labels):
        lines.append(
            f"Distinct answers that are no row's label: {invented:,}. macro_f1 counts each as a label with an F1 of 0; "
            "--candidates holds the answers to a list."
        )
    mistakes = [(pair, count) for pair, count in confusions.most_common() if pair[0] != pair[1]]
    if mistakes:
        lines.append("Commonest confusions:")
    for (truth, prediction), count in mistakes[:SHOWN_CONFUSIONS]:
        lines.append(f"{count:6,}  {shown(truth)} answered as {shown(prediction)}")
    return "\n".join(lines)
