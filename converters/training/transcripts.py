"""An app's traffic in the model's own tokens, for the teacher to read."""

import dataclasses
import itertools
import random
from collections.abc import Iterator, Sequence

from converters.reports import Reports
from converters.training.scripts import Scripts, Transcript
from converters.training.traffic import Answer, Chat, Recording
from litert_executor.errors import Error
from litert_executor.executor.batch import common_prefix_length

HOLD_OUT_EVERY = 8  # of an app's prompts, which are few, and whose score is the one that counts
_MAX_BATCH_SIZE = 32
_MAX_PADDING = 1.25  # a batch's longest text over its shortest, since all are run to one length
_COMPARED_CHARACTERS = 16


@dataclasses.dataclass(frozen=True)
class Traffic:
    training: list[Transcript]
    held_out: list[Transcript]

    @classmethod
    def of(cls, recordings: Sequence[Recording], scripts: Scripts, max_length: int, reports: Reports) -> "Traffic":
        """Drops repeats, and cuts each text to `max_length` tokens."""
        answers = [one for one in recordings if isinstance(one, Answer)]
        for _, of_one_file in itertools.groupby(answers, lambda answer: answer.file):
            _check_tokens(list(of_one_file), scripts)
        whole = [_of_answer(one) if isinstance(one, Answer) else _of_chat(one, scripts) for one in recordings]
        cut = (Transcript(text.tokens[:max_length], text.in_answer[:max_length]) for text in whole)
        texts = [text for text in dict.fromkeys(cut) if any(text.in_answer)]
        too_long = sum(len(text.tokens) > max_length for text in whole)
        if too_long:
            reports.send(
                warning=f"{too_long:,} texts of --from are cut to the {max_length:,} tokens that training takes."
            )
        if recordings and not texts:
            raise Error(f"The texts of --from have no answer within their first {max_length:,} tokens. Give others.")
        # Texts with one first prompt stay together: several answers to it, or a conversation that was saved twice.
        prompts = list(dict.fromkeys(map(_first_prompt, texts)))
        random.Random(0).shuffle(prompts)
        held_out = set(prompts[HOLD_OUT_EVERY - 1 :: HOLD_OUT_EVERY])
        return cls(
            training=[text for text in texts if _first_prompt(text) not in held_out],
            held_out=[text for text in texts if _first_prompt(text) in held_out],
        )

    def prompts(self, max_tokens: int) -> list[list[int]]:
        """The first prompt of each text that is trained on, to be answered again in other words."""
        prompts = map(_first_prompt, self.training)
        return [list(prompt) for prompt in prompts if 0 < len(prompt) <= max_tokens]

    def batches(self, max_tokens: int) -> list[list[tuple[Transcript, bool]]]:
        """Texts of similar length, each with whether it is held out. Any first few batches have all kinds of length."""
        marked = [*zip(self.training, itertools.repeat(False)), *zip(self.held_out, itertools.repeat(True))]
        batches: list[list[tuple[Transcript, bool]]] = []
        for text, is_held_out in sorted(marked, key=lambda pair: len(pair[0].tokens)):
            last = batches[-1] if batches else []
            has_room = len(last) < min(_MAX_BATCH_SIZE, max_tokens // len(text.tokens))
            if not (last and has_room and len(text.tokens) <= _MAX_PADDING * len(last[0][0].tokens)):
                batches.append([])
            batches[-1].append((text, is_held_out))
        random.Random(0).shuffle(batches)
        return batches


def _first_prompt(text: Transcript) -> tuple[int, ...]:
    return text.tokens[: text.in_answer.index(True)]


def _check_tokens(answers: Sequence[Answer], scripts: Scripts) -> None:
    """Refuses answers whose token ids are another tokenizer's. A stop string or a marker may change the odd text."""
    strangers = [answer for answer in answers if not scripts.has_tokens(answer.prompt_tokens + answer.tokens)]
    if not strangers:
        with_text = [answer for answer in answers if answer.text.strip()]
        strangers = [
            one for one in with_text if one.text.strip()[:_COMPARED_CHARACTERS] not in scripts.decode(one.tokens)
        ]
        if len(strangers) <= len(with_text) / 2:
            return
    first = strangers[0]
    raise Error(
        f"The tokens on line {first.line} of {first.file} are not this model's. Give --from answers that it wrote."
    )


def _of_answer(answer: Answer) -> Transcript:
    in_answer = (False,) * len(answer.prompt_tokens) + (True,) * len(answer.tokens)
    return Transcript((*answer.prompt_tokens, *answer.tokens), in_answer)


def _of_chat(chat: Chat, scripts: Scripts) -> Transcript:
    """The conversation as the chat template writes it. An answer runs from its prompt's end to the next stop token."""
    try:
        tokens = scripts.chat_tokens([*chat.messages, {"role": "user", "content": "."}], chat.tools)
        starts = list(_answer_starts(chat, tokens, scripts))
    except Error as error:
        raise Error(f"The conversation in {chat.origin} does not suit this model. {error}") from None
    in_answer = [False] * len(tokens)
    end = 0
    for start in starts:
        end = next((at for at in range(start, len(tokens)) if tokens[at] in scripts.stop_tokens), len(tokens))
        in_answer[start:end] = [True] * (end - start)
    return Transcript(tuple(tokens[: end + 1]), tuple(in_answer[: end + 1]))


def _answer_starts(chat: Chat, tokens: list[int], scripts: Scripts) -> Iterator[int]:
    for index, message in enumerate(chat.messages):
        if index and message["role"] == "assistant":
            yield common_prefix_length(scripts.chat_tokens(chat.messages[:index], chat.tools), tokens)
