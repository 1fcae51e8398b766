"""The one table of names: which column holds which part of an example. A new spelling is one more word in it."""

from functools import lru_cache

from util import UserError

# Each part's names, in ranks. A column of a later rank is used only if the row has none of an earlier one.
NAMES = {
    "prompt": ("instruction question prompt", "query problem instructions questions prompts queries"),
    "input": ("input context", "passage"),
    "choices": ("choices", "options"),
    "lone_prompt": (
        "user human user_message user_input user_prompt inputs input_text text_input src",
        "text sentence utterance review article document dialogue",
    ),
    "answer": (
        "output response answer answers target completion",
        "chosen preferred_output",
        "outputs responses targets completions reply assistant gpt final_answer expected_answer summary",
        "output_text expected_output assistant_response correct_answer answerkey ideal highlights tgt",
        "label_text",
        "label labels category intent sentiment class",
    ),
    "solution": (
        "solution solutions generated_solution canonical_solution",
    ),  # trained, while the answer beside it is for scoring
    "reasoning": ("reasoning_content",),
    "chat": ("messages conversations conversation", "contents chat dialog"),
    "history": ("history chat_history",),
    "system": ("system system_prompt", "systeminstruction system_instruction system_message systemprompt"),
    "tools": ("tools functions", "toolconfig"),
    "mask": ("mask",),  # NeMo's: the speakers who are not trained
    "wanted": ("kto_tag", "label"),  # false on an example of what not to say
    "weight": ("weight", "loss_weight", "sample_weight"),
    "media": ("image", "images", "audio", "audios", "video", "videos"),
    "text": ("text",),
    "source": (),  # only --columns asks for citations
}
# Lists of rows inside a row: Self-Instruct's, SQuAD's, and the one object that some programs wrap a file in.
NESTED_ROWS = ("instances", "data", "paragraphs", "qas", "rows", "examples", "records")
BESIDE_A_DOCUMENT = """id _id idx index url uri title source meta metadata date timestamp author license language lang
    language_score dump file_path filename token_count""".split()  # noqa: SIM905

# The same for the fields of one message.
MESSAGE_NAMES = {
    "role": "role from speaker author",
    "content": "content value text parts",
    "reasoning_content": "reasoning_content reasoning thinking",
    "tool_calls": "tool_calls function_call function_calls",
    "weight": "weight loss_weight loss loss_mask loss_scale train training trainable",  # 0 or false: not trained
    "masked": "masked mask",  # true: not trained
    "spans": "train_detail training_detail",  # a part of the message is trained
}
ROLE_NAMES = {
    "system": "system developer",
    "user": "user human prompter",
    "assistant": "assistant gpt bot chatbot model ai chatgpt bard bing",
    "tool": "tool observation function function_response tool_response ipython",
    "tool_call": "function_call tool_call",  # an assistant's turn that holds its calls as JSON
}
# And for the parts of a message's content that are not text.
PART_KINDS = {
    "call": "tool_use toolUse functionCall function_call",
    "result": "tool_result toolResult functionResponse function_response",
    "reasoning": "thinking reasoningContent",
}


def by_name(table: dict[str, str]) -> dict[str, str]:
    return {name: meaning for meaning, names in table.items() for name in names.split()}


FIELD_OF, ROLE_OF, KIND_OF_PART = by_name(MESSAGE_NAMES), by_name(ROLE_NAMES), by_name(PART_KINDS)
# The fields of a turn that holds both sides of an exchange.
EXCHANGE_PARTS = by_name(
    {
        "prompt": f"{ROLE_NAMES['user']} {' '.join(NAMES['prompt'])}",
        "answer": f"{ROLE_NAMES['assistant']} {NAMES['answer'][0]}",
    }
)
RANKS = {part: [names.split() for names in ranks] for part, ranks in NAMES.items()}
USUAL_ANSWERS = RANKS["answer"][0] + RANKS["answer"][1]
PLAIN_ANSWERS = set(RANKS["answer"][0]) - {"completion", "answers"}  # those that need no second look
# What may stand before = in --columns: a part, or any of its names.
PART_OF = by_name({part: " ".join(ranks) for part, ranks in reversed(NAMES.items())})
PART_OF |= {"text": "text", "reasoning": "reasoning", "source": "source", "sources": "source"}

Shape = dict[str, tuple[str, ...]]  # for each part, the keys of the row that hold it: one, unless --columns joins some


def clean_name(cell: object) -> str:
    return "" if cell is None else str(cell).replace("\ufeff", "").strip().lower().replace(" ", "_")


@lru_cache
def renamings(columns: tuple[str, ...]) -> dict[str, str]:
    """--columns, as {our name: the file's}."""
    pairs = [pair.partition("=") for pair in columns]
    if not all(equals and clean_name(ours) in PART_OF for ours, equals, _ in pairs):
        raise UserError(
            "columns must look like instruction=Q,output=A, with one of instruction, input, output, system, messages, "
            "history, reasoning, source or text before each ="
        )
    return {clean_name(ours): clean_name(theirs) for ours, _, theirs in pairs}


def known_names(columns: tuple[str, ...]) -> set[str]:
    """The column names that mean something, by which a table's header is found."""
    given = renamings(columns).values()
    return {*PART_OF, *given, *(name.strip("_") for joined in given for name in joined.split("+"))} - {""}


def listing(keys: tuple[str, ...]) -> str:
    return f"the columns are {', '.join(repr(key.lower()[:40]) for key in keys[:20])}"


def asked_parts(keys: tuple[str, ...], columns: tuple[str, ...]) -> Shape:
    """The parts that --columns names. One that is switched off has no keys."""
    key_of, asked = {clean_name(key): key for key in keys}, {}
    for ours, theirs in renamings(columns).items():
        names = [theirs] if theirs in key_of else [name.strip("_") for name in theirs.split("+")]
        if absent := [name for name in names if theirs and name not in key_of]:
            raise UserError(f"--columns names {absent[0]!r}, but {listing(keys)}")
        if theirs or PART_OF[ours] != "answer":  # `label=` sets one column aside, and the answer is still needed
            asked[PART_OF[ours]] = tuple(key_of[name] for name in names) if theirs else ()
    return asked


@lru_cache
def find_shape(keys: tuple[str, ...], columns: tuple[str, ...], need_answers: bool) -> Shape:
    asked = asked_parts(keys, columns)
    set_aside = [ours for ours, theirs in renamings(columns).items() if not theirs]
    free = [key for key in keys if clean_name(key) not in set_aside and not any(key in own for own in asked.values())]
    shape = {part: own for part, own in asked.items() if own}

    def take(part: str, last_rank: int | None = None) -> None:
        """Gives the part its column, if the row has one among the names of the first `last_rank` ranks."""
        for names in RANKS[part][:last_rank] if part not in asked and part not in shape else ():
            found = [key for key in free if clean_name(key) in names]
            if len(found) > 1:
                raise UserError(
                    f"{listing(keys)}, so {found[0]} or {found[1]} could hold the {part.removeprefix('lone_')}; "
                    f"choose, as in --columns {clean_name(found[0]).replace('text', 'input')}={found[0]}"
                )
            if found:
                free.remove(found[0])
                shape[part] = (found[0],)
                return

    if not shape and {clean_name(key) for key in free} <= {"", "text", *BESIDE_A_DOCUMENT}:
        take("text")
    if "text" in shape and "answer" not in shape:
        return {"text": shape["text"]}
    if "text" in shape:
        shape["lone_prompt"] = shape.pop("text")
    for part in ("history", "system", "tools", "reasoning", "media", "weight"):
        take(part)
    if "answer" not in shape:
        take("chat", last_rank=1)
    if "chat" not in shape:
        take("prompt")
        take("input", last_rank=None if "prompt" in shape else 1)
    if not shape.keys() & {"chat", "prompt", "input", "lone_prompt"}:
        take("chat")
    if "chat" in shape:
        take("mask")
        take("wanted")
        if "chat" not in asked:
            take("answer", last_rank=2)  # as in a preference row
        return shape

    if not shape.keys() & {"prompt", "input"}:
        take("lone_prompt")
    if "lone_prompt" in shape:
        shape["prompt"] = shape.pop("lone_prompt")
    take("choices")
    take("answer", last_rank=4)  # a class comes later, and only if there is no solution either
    if "answer" not in asked and ("answer" not in shape or "answer" in name_of(shape, "answer")):
        take("solution")
    if need_answers and "solution" not in shape:
        take("answer")
    take("wanted", last_rank=None if name_of(shape, "prompt") == "prompt" else 1)
    has_prompt = bool(shape.keys() & {"prompt", "input"}) or name_of(shape, "answer") == "chosen"
    if not has_prompt or (need_answers and not shape.keys() & {"answer", "solution"}):
        raise UserError(
            f"no {'answer' if has_prompt else 'prompt'} found: {listing(keys)}. Add it, or name yours as in --columns "
            "instruction=Q,output=A (for documents, text=T; for a table with no header row, instruction=1,output=2)"
        )
    return shape


@lru_cache
def plain_shape(keys: tuple[str, ...]) -> tuple[str, str, str, list[str]] | None:
    """The keys of the prompt, the input and the answer, and those left over, if a row has no other part."""
    shape = find_shape(keys, (), need_answers=False)
    prompt, input, answer = (name_of(shape, part) for part in ("prompt", "input", "answer"))
    used = [own[0] for own in shape.values()]
    if len(shape) != 2 + bool(input) or not prompt or answer not in PLAIN_ANSWERS:
        return None
    return (
        shape["prompt"][0],
        shape.get("input", ("",))[0],
        shape["answer"][0],
        [key for key in keys if key not in used],
    )


def name_of(shape: Shape, part: str) -> str:
    return "+".join(map(clean_name, shape.get(part, ())))
