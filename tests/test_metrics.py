"""The metrics against values worked out apart from them, and beam search against scoring every candidate in full."""

import random
from dataclasses import replace
from itertools import count, product

import pytest
import torch
from sklearn.metrics import accuracy_score, f1_score, precision_recall_fscore_support
from test_generate import PLAIN, load, mixed_prompts, save_model
from tiny import needs_cuda
from toy_tokenizer import CHATML

from corpus.split import Question
from inference import candidates, classes, metrics
from inference.predict import Prediction, predict
from loss import Abandoned
from pretrained.template import load_template, user_message
from pretrained.tokenizer import load_tokenizer
from util import UserError

LIST = ["Yes", "Yes please", "Yesterday", "No", "Not", "a", "ab", "abc", "b", "café", "the task", "<|endoftext|>"]


@pytest.mark.parametrize(
    ("answer", "gold", "exact", "f1"),
    [
        ("The  Eiffel Tower!", "eiffel tower", 1, 1),
        ("U.S.A.", "usa", 1, 1),
        ("another theme", "other me", 0, 0),
        ("tower eiffel", "eiffel tower", 0, 1),
        ("it is in Paris", "Paris, France", 0, 1 / 3),  # precision 1/4, recall 1/2
        ("go go go", "go go stop now", 0, 4 / 7),  # precision 2/3, recall 2/4
        ("", "Paris", 0, 0),
        ("COVID-19 cost $1,000.", "covid19 cost 1000", 1, 1),
        # A gold answer that the rules would erase.
        ("the", "a", 0, 0),
        ("....", "A", 0, 0),
        ("", "A", 0, 0),
        ("(a)", "A", 1, 1),
        ("+", "-", 0, 0),
        ("+", "+", 1, 1),
        # Numbers that differ by their punctuation alone.
        ("83373", "-833.73", 0, 0),
        ("833.73", "-833.73", 0, 0),
        ("-$833.73.", "-833.73", 1, 1),
        ("1/2 cup", "12 cup", 0, 1 / 2),
        ("5", ".5", 0, 0),
        ("\N{MINUS SIGN}.5", "-.5", 1, 1),
        # Scripts without spaces.
        ("北京是首都", "南京是首都", 0, 4 / 5),
        ("東京タワーです。", "東京タワーです", 1, 1),
        ("สวัสดี", "สวัสด", 0, 10 / 11),
        ("气温是-5度", "气温是5度", 0, 4 / 5),
    ],
)
def test_squad_rules(answer, gold, exact, f1):
    assert (metrics.exact_match(answer, gold), metrics.f1(answer, gold)) == pytest.approx((exact, f1))


@pytest.mark.parametrize(
    ("answer", "gold", "right"),
    [
        ("3 + 4 is 7, so she has $1,250.00.", "1000+250=<<1250>>\n#### 1250", 1),
        ("18, not 19", "#### 18", 0),
        ("it falls to -5", "#### 5", 0),
        ("a loss: -$5", "#### -5", 1),
        ("pages 10-12", "#### 12", 1),
        ("1,2,3", "3", 1),
        ("about .5", "0.50", 1),
        ("That is all.5", "5", 1),
        ("12345678901234567891", "12345678901234567890", 0),
        ("none", "none", 0),
        ("答案是-5", "-5", 1),
        ("\N{MINUS SIGN}5", "5", 0),
    ],
)
def test_final_number(answer, gold, right):
    assert metrics.final_number(answer, gold) == right


def test_shares_take_the_best_gold_answer_and_have_standard_errors():
    questions = [Question([], "", ["1972", "December 1972"], [])] * 4
    predictions = [Prediction(answer, []) for answer in ("december 1972", "in 1972", "no", "never")]
    figures = metrics.summarise(metrics.mark(questions, predictions, ["exact_match", "f1"]))
    expected = {"exact_match": 0.25, "exact_match_stderr": 0.25, "f1": 5 / 12, "f1_stderr": 0.25}
    assert figures == pytest.approx(expected)


@pytest.mark.parametrize(
    ("answer", "gold", "right"),
    [
        ("<think>\n\n</think>\n\n42", "42", 1),
        ("41? No.\n</think>\n42", "<think>6 times 7</think>42", 1),  # the prompt opened the block
        ("<think>42</think>41", "42", 0),
        ("<think>perhaps 42", "42", 0),
    ],
)
def test_only_what_follows_the_reasoning_is_marked(answer, gold, right):
    names = ["exact_match", "f1", "final_number"]
    assert metrics.mark([Question([], "", [gold], [])], [Prediction(answer, [])], names) == [
        dict.fromkeys(names, right)
    ]


def test_hits_over_all_rows_and_over_the_correctly_answered():
    questions = [Question([], "", ["x"], sources) for sources in (["a"], ["a", "b"], ["a"], ["a"], [])]
    predictions = [("x", ["a"]), ("x", ["c", "d", "b"]), ("y", ["a"]), ("y", ["b", "c", "d", "a"]), ("x", ["a"])]
    figures = metrics.summarise(metrics.mark(questions, predictions, metrics.HITS))
    assert [figures[name] for name in metrics.HITS] == [0.5, 0.75, 1]
    assert [figures[f"{name}_when_correct"] for name in metrics.HITS] == [0.5, 1, 1]
    assert figures["correctly_answered"] == 2


@pytest.mark.parametrize("seed", range(20))
def test_accuracy_and_macro_f1_equal_scikit_learns(seed):
    draw = random.Random(seed)
    true = draw.choices(["A", "a", "the", "b c", "never said"], k=draw.randint(1, 30))
    said = draw.choices(["A", "a", "the", "b c", "made up", ""], k=len(true))
    questions = [Question([], "", [f" {label}"], []) for label in true]
    predictions = [Prediction(f"{label}\n", []) for label in said]
    confusions = metrics.count_confusions(questions, predictions)
    figures = metrics.summarise(metrics.mark(questions, predictions, ["accuracy"]))
    assert figures["accuracy"] == pytest.approx(accuracy_score(true, said))
    assert classes.macro_f1(confusions) == pytest.approx(f1_score(true, said, average="macro"))
    scores = classes.label_scores(confusions)
    theirs = precision_recall_fscore_support(true, said, labels=list(scores), average=None, zero_division=0)
    assert list(scores.values()) == [pytest.approx(row) for row in zip(*theirs, strict=True)]


def exhaustive(peer, prompt, spellings):
    def chance(text):
        ids = torch.tensor([prompt + spellings[text]])
        with torch.no_grad():
            return peer(ids).logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])[len(prompt) - 1 :].sum()

    return sorted(spellings, key=chance, reverse=True)[:10]


def with_list(folder, texts, **changes):
    (folder / "list.txt").write_text("\n".join(texts), encoding="utf-8")
    return replace(PLAIN, candidates=str(folder / "list.txt"), **changes)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize(
    ("family", "chat", "space"), [("gpt2", None, " "), ("llama", CHATML, "")], ids=["gpt2", "chat"]
)
def test_choices_are_ranked_as_by_scoring_every_one(tmp_path, where, family, chat, space):
    peer, options = (
        save_model(tmp_path, family, padding=20, chat_template=chat),
        with_list(tmp_path, LIST, device=where),
    )
    engine = load(tmp_path, options)
    stop = engine.template.tokenizer.whole_tokens["<|im_end|>" if chat else "<|endoftext|>"]
    spellings = {text: engine.template.tokenizer.encode(space + text) + [stop] for text in LIST}
    questions = [Question(prompt, "", [space + "Yes"], []) for prompt in mixed_prompts(4)]
    expected = [exhaustive(peer, question.prompt_ids, spellings) for question in questions]
    assert predict(engine, questions, options) == [(ranking[0], ranking) for ranking in expected]


def test_a_list_longer_than_the_beam_is_pruned_to_the_likeliest(tmp_path):
    peer = save_model(tmp_path)
    engine = load(tmp_path)
    spellings = {str(ids): [*ids, 0] for ids in product(range(1, 7), repeat=2)}
    (ranking,) = candidates.rank(engine, [[9, 8]], candidates.Trie(spellings), 256)
    assert len(set(ranking)) == 10 and list(ranking)[:3] == exhaustive(peer, [9, 8], spellings)[:3]


def test_a_choice_that_passes_the_context_is_left_out(tmp_path):
    save_model(tmp_path, context=16)
    engine = load(tmp_path)
    trie = candidates.Trie({"fits": [1, 2, 3], "long": [1, 2, 4, 5]})
    tight, roomy = candidates.rank(engine, [[7] * 13, [7]], trie, 16)
    assert list(tight) == ["fits"] and sorted(roomy) == ["fits", "long"]


def test_sources_are_ranked_after_the_models_own_answer(tmp_path, monkeypatch):
    peer, options = save_model(tmp_path), with_list(tmp_path, LIST)
    engine = load(tmp_path)
    monkeypatch.setattr("inference.predict.answer_batch", lambda *_: {0: "Paris.<url>made up</url>"})
    encode = engine.template.tokenizer.encode
    expected = exhaustive(peer, [4, 5, *encode("Paris.<url>")], {text: encode(f"{text}</url") for text in LIST})
    assert predict(engine, [Question([4, 5], "", ["x"], ["No"])], options) == [("Paris.", expected)]


def test_an_answer_that_fills_the_context_still_cites(tmp_path):
    save_model(tmp_path, context=32)
    options = with_list(tmp_path, ["a", "b"], max_new_tokens=99)
    (prediction,) = predict(load(tmp_path), [Question([4, 5], "", ["x"], ["a"])], options)
    assert len(prediction.answer) > 20 and sorted(prediction.ranking) == ["a", "b"]


@pytest.mark.parametrize("tags", [(), ("<url>", "</url>")])
def test_a_source_is_spelled_as_in_training_where_tokens_span_the_tag(tmp_path, tags, monkeypatch):
    monkeypatch.setattr("toy_tokenizer.WORDS", ".< >/ /</ ><")
    save_model(tmp_path)
    template = load_template(load_tokenizer(str(tmp_path), tags), None)
    trie, merged = candidates.source_trie(template, ["/wiki/", "b"])
    for source in ("/wiki/", "b"):
        answer = {"role": "assistant", "content": f"Paris.<url>{source}</url><url>c</url>"}
        trained, node = template.turn_ids([user_message("?"), answer])[1], trie.root
        start = len(template.tokenizer.encode("Paris.<url>")) - merged
        while not node.complete:
            node, start = node.children[trained[start]], start + 1
        assert node.complete == [source]


def test_validation_gives_the_named_metrics_and_can_be_abandoned(tmp_path):
    save_model(tmp_path)
    loaded, options = load(tmp_path), replace(PLAIN, metrics=("loss", "exact_match"), temperature=9)
    questions = [Question([n], "", ["x"], []) for n in range(4)]
    questions[2].answers = [predict(loaded, questions, PLAIN)[2].answer]
    assert metrics.score_answers(loaded, questions, options) == {"exact_match": 0.25}
    labelled = replace(options, metrics=("accuracy", "macro_f1"))
    said = [prediction.answer.strip() for prediction in predict(loaded, questions, PLAIN)]
    macro = f1_score([question.answers[0].strip() for question in questions], said, average="macro")
    assert metrics.score_answers(loaded, questions, labelled) == pytest.approx({"accuracy": 0.25, "macro_f1": macro})
    calls = count()
    with pytest.raises(Abandoned):
        metrics.score_answers(loaded, questions, options, lambda: next(calls) == 3)


def test_mistakes_with_the_list_are_found_early(tmp_path):
    with pytest.raises(UserError, match="--candidates FILE"):
        metrics.check_options(replace(PLAIN, metrics=("hits@3",)))
    with pytest.raises(UserError, match="no file"):
        metrics.check_options(replace(PLAIN, candidates=str(tmp_path / "absent.txt")))
    with pytest.raises(UserError, match="empty"):
        metrics.check_options(with_list(tmp_path, ["", " "]))
    with pytest.raises(UserError, match="such as 'Yes'"):
        metrics.check_questions([Question([], "", ["Yes"], [])], with_list(tmp_path, ["yes", "no"]))
