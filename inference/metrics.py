"""Marks a model's answers: exact match and F1 by SQuAD's rules, the final number, labels, and hits in a ranking."""

import re
import string
from collections import Counter
from collections.abc import Callable
from decimal import Decimal
from statistics import fmean, stdev

from config import HITS, ScoringOptions
from corpus.split import Question
from inference.candidates import read_candidates
from inference.classes import Confusions, macro_f1
from inference.engine import Engine
from inference.predict import Prediction, predict
from util import UserError, say

# Scripts that put no spaces between words: Thai, Lao, Tibetan, Myanmar, Khmer, kana and Chinese characters.
UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff]"
)
PUNCTUATION = re.escape(string.punctuation + "。、，．：；！？「」『』（）《》〈〉【】・")
# A dash after a word or a number is no minus sign, and a comma belongs to a number only between thousands.
NUMBER = re.compile(r"((?<![\w)])-\$?)?((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")
# The first group is punctuation that changes a number: a minus sign, a leading point, or anything between two digits.
KEPT_OR_DROPPED = re.compile(
    rf"((?<![\w)])-(?=\.?\d)|(?<![\w.])\.(?=\d)|(?<=\d)[{PUNCTUATION}]+(?=\d))|[{PUNCTUATION}]"
)


def after_reasoning(text: str) -> str:
    """A thinking model's answer follows its </think>. If it was cut off before that, there is none."""
    answer = text.rpartition("</think>")[2]
    return "" if answer.lstrip().startswith("<think>") else answer


def with_plain_numbers(text: str) -> str:
    """-$1,250 becomes -1250. Each character of a script without spaces becomes a word, so that a sign can follow it."""
    spaced = UNSPACED.sub(r" \g<0> ", text).replace("\N{MINUS SIGN}", "-")
    return NUMBER.sub(lambda number: ("-" if number[1] else "") + number[2].replace(",", ""), spaced)


def words_to_compare(answer: str, gold: str) -> list[list[str]]:
    """SQuAD's words: lower case, with no punctuation and no articles. A step that would erase the gold is not taken."""
    written = [with_plain_numbers(text.lower()) for text in (answer, gold)]
    no_punctuation = [KEPT_OR_DROPPED.sub(r"\1", text) for text in written]
    no_articles = [re.sub(r"\b(a|an|the)\b", " ", text) for text in no_punctuation]
    texts = next((texts for texts in (no_articles, no_punctuation) if texts[1].strip()), written)
    return [text.split() for text in texts]


def exact_match(answer: str, gold: str) -> float:
    given, wanted = words_to_compare(answer, gold)
    return float(given == wanted != [])


def f1(answer: str, gold: str) -> float:
    given, wanted = map(Counter, words_to_compare(answer, gold))
    return 2 * (given & wanted).total() / (given + wanted).total() if wanted else 0.0


def last_number(text: str) -> Decimal | None:
    numbers = [sign + digits for sign, digits in NUMBER.findall(with_plain_numbers(text))]
    return Decimal(numbers[-1]) if numbers else None


def final_number(answer: str, gold: str) -> float:
    return float(last_number(gold) is not None and last_number(answer) == last_number(gold))


def accuracy(answer: str, gold: str) -> float:
    return float(answer.strip() == gold.strip())


COMPARISONS = {"exact_match": exact_match, "f1": f1, "final_number": final_number, "accuracy": accuracy}


def answer_metrics(options: ScoringOptions) -> list[str]:
    """Those that need the model's answers. A list of candidates gives all the hits, unless some are named."""
    names = [name for name in options.metrics if name in (*COMPARISONS, "macro_f1", *HITS)]
    return [*names, *HITS] if options.candidates and not set(names) & set(HITS) else names


def right_choices(question: Question, cites: bool) -> set[str]:
    return set(question.sources) if cites else {after_reasoning(answer).strip() for answer in question.answers}


def check_options(options: ScoringOptions) -> None:
    """Of one set."""
    for file in options.candidates:
        read_candidates(file)
    if len(options.candidates) > 1:
        raise UserError("a set takes one list; to give each its own, write --candidates SET=FILE SET=FILE")
    hits = [name for name in options.metrics if name in HITS]
    if hits and not options.candidates:
        raise UserError(f"{hits[0]} ranks a list; give it as --candidates FILE, with one candidate a line")


def check_questions(questions: list[Question], options: ScoringOptions) -> None:
    """Refuses a metric that could only be zero."""
    if not all(question.answers for question in questions):
        raise UserError("documents have no answers to compare with; score them with --metrics loss,perplexity alone")
    if "final_number" in options.metrics and not any(NUMBER.search(gold) for q in questions for gold in q.answers):
        raise UserError("final_number needs answers that hold a number, and none does; use exact_match or f1")
    for file in options.candidates:
        listed, cites = set(read_candidates(file)), any(question.sources for question in questions)
        wanted = [choices for question in questions if (choices := right_choices(question, cites))]
        absent, kind = [min(choices) for choices in wanted if not choices & listed], "source" if cites else "answer"
        if len(absent) == len(wanted):
            raise UserError(f"{file} holds no row's {kind}; list them as written, such as {absent[0]!r}")
        if absent:
            say(f"{file} lacks the {kind} of {len(absent):,} rows, such as {absent[0]!r}; they will miss")


def mark(questions: list[Question], predictions: list[Prediction], names: list[str]) -> list[dict[str, float]]:
    """Each row's marks, against the best of its right answers. A row has only those that apply to it."""
    cites, rows = any(question.sources for question in questions), []
    for question, (answer, ranking) in zip(questions, predictions, strict=True):
        given, golds = after_reasoning(answer), [after_reasoning(gold) for gold in question.answers]
        best = {name: max(compare(given, gold) for gold in golds) for name, compare in COMPARISONS.items()}
        marks = {name: best[name] for name in names if name in best}
        right = right_choices(question, cites)
        for name in (name for name in names if name in HITS and right):
            marks[name] = float(not right.isdisjoint(ranking[: int(name.removeprefix("hits@"))]))
            if cites:
                marks["correctly_answered"] = best["exact_match"]
            if cites and best["exact_match"]:
                marks[f"{name}_when_correct"] = marks[name]
        rows.append(marks)
    return rows


def summarise(rows: list[dict[str, float]]) -> dict[str, float]:
    """Each share with its standard error, and the count of the correctly answered rows."""
    figures: dict[str, float] = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        marks = [row[name] for row in rows if name in row]
        if name == "correctly_answered":
            figures[name] = int(sum(marks))
        else:
            figures[name] = fmean(marks)
            figures[f"{name}_stderr"] = stdev(marks) / len(marks) ** 0.5 if len(marks) > 1 else 0.0
    return figures


def count_confusions(questions: list[Question], predictions: list[Prediction]) -> Confusions:
    """A row with several right labels counts under the predicted one if that is right, and else under its first."""
    confusions: Confusions = Counter()
    for question, prediction in zip(questions, predictions, strict=True):
        predicted, *labels = (after_reasoning(text).strip() for text in (prediction.answer, *question.answers))
        confusions[predicted if predicted in labels else labels[0], predicted] += 1
    return confusions


def score_answers(
    engine: Engine, questions: list[Question], options: ScoringOptions, stop: Callable[[], bool] = lambda: False
) -> dict[str, float]:
    """For validation. Every rank calls it, and gets the same figures."""
    predictions = predict(engine, questions, options, stop)
    figures = summarise(mark(questions, predictions, answer_metrics(options)))
    if "macro_f1" in options.metrics:
        figures["macro_f1"] = macro_f1(count_confusions(questions, predictions))
    return {name: figure for name, figure in figures.items() if not name.endswith("_stderr")}
