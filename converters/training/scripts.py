"""Scripts for the conversations that the model generates with itself, and the seed prompts that they start from.

A script is a generator that drives one conversation. It yields either a token to append, or a `Draw`, which has the
model sample one. It is then sent the token.

A recipe is the template of a user's turn: a few words, which the model continues. `{name}` stands for one of
`WORDS[name]`. `<N>` lets the model write up to about N tokens, and `<N+>` makes it write on even if it would rather
end its turn.
"""

import collections
import dataclasses
import itertools
import random
import re
from collections.abc import Collection, Generator, Mapping, Sequence
from typing import NamedTuple

from converters.checkpoint.checkpoint import Checkpoint
from litert_executor.errors import Error
from litert_executor.text.chat_template import ChatTemplate
from litert_executor.text.messages import Messages
from litert_executor.text.options import PromptOptions
from litert_executor.text.prompt import encode_prompt
from litert_executor.text.rendering import THINKING_SWITCHES
from litert_executor.text.tokenizer import JsonTokenizer
from litert_executor.text.tools import Tools

_ANSWER_TOKENS = 144
_ANSWER_TEMPERATURES = (0.0, 0.0, 0.4, 0.7)
_PROMPT_TEMPERATURE = 0.85
_GRACE_TOKENS = 24  # beyond a length limit, in which to finish a sentence
_LOOP_NGRAM = 10  # a text is in a loop once an n-gram of this size comes a third time
_PASSAGE_CHARACTERS = 1200
_MAX_PASSAGES = 2000  # from one text, evenly spread
_PLACEHOLDERS = "\ue000\ue001\ue002"  # stand for three messages while the chat template is taken apart
_RECIPE_PART = re.compile(r"([^<]*)(?:<(\d+)(\+?)>)?")  # given text, and then perhaps <N> or <N+>


@dataclasses.dataclass(frozen=True)
class Draw:
    """A script's request that the model sample the next token."""

    temperature: float
    may_stop: bool  # whether the token may be a stop token
    is_answer: bool = False


class Answered(int):
    """A token to append, which is part of an answer that the model gave earlier."""


Script = Generator[int | Draw, int, None]


class Transcript(NamedTuple):
    """A text from an app's own traffic."""

    tokens: tuple[int, ...]
    in_answer: tuple[bool, ...]


class ChatFormat(NamedTuple):
    """The tokens that a chat template puts around messages."""

    prefix: list[int]  # before the first prompt
    before_answer: list[int]
    before_prompt: list[int]  # after an answer


class Scripts:
    """Makes scripts in one model's tokens and chat format."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.stop_tokens: Collection[int] = checkpoint.text.stop_tokens()
        self._tokenizer = JsonTokenizer(checkpoint.text.tokenizer_json())
        self._vocabulary_size = checkpoint.spec.vocabulary_size
        self._answered: set[tuple[int, ...]] = set()
        source = checkpoint.text.chat_template
        self._template = ChatTemplate(source, checkpoint.text.special_tokens()) if source else None
        # The template's default comes first. If it has a switch for thinking, the other setting follows.
        settings = [{}, dict.fromkeys(THINKING_SWITCHES, False), dict.fromkeys(THINKING_SWITCHES, True)]
        distinct = dict.fromkeys(_split_template(self._template, variables) for variables in settings)
        self.formats = [
            ChatFormat(self._tokenizer.encode(prefix, add_start=self._template is None), *map(self._encode, rest))
            for prefix, *rest in distinct
        ]

    def chat_tokens(self, prompt: str | Messages, tools: Tools | None = None) -> list[int]:
        """A conversation's tokens up to its next answer, just as `generate` would make them."""
        context = len(str([prompt, tools])) + 1024
        return encode_prompt(prompt, self._tokenizer, self._template, PromptOptions(tools=tools), context=context)

    def has_tokens(self, tokens: Sequence[int]) -> bool:
        return all(0 <= token < self._vocabulary_size for token in tokens)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens)

    def calibration_tokens(self) -> list[int]:
        """A varied text, on which to quantize the teacher."""
        return self.chat_tokens(" ".join(SHORT_RECIPES))

    def prompts_about(self, text: str, max_tokens: int) -> list[list[int]]:
        """Prompts that each hold a passage of the text, and a task about it."""
        rng = random.Random(0)
        starts = range(0, len(text), _PASSAGE_CHARACTERS)
        prompts = []
        for start in starts[:: 1 + len(starts) // _MAX_PASSAGES]:
            passage = text[start : start + _PASSAGE_CHARACTERS].strip()
            task = rng.choice(_COMPLETE_TASKS)
            while passage:
                prompt = self.chat_tokens(f"{passage}\n\n{task}")
                if len(prompt) <= max_tokens:
                    prompts.append(prompt)
                    break
                passage = passage[: len(passage) * 3 // 4]
        return prompts

    def self_chat(self, rng: random.Random, chat: ChatFormat, *, long: bool) -> Script:
        """The model writes both sides of a conversation, without end. A `long` one is about a document."""
        yield from _force(chat.prefix)
        yield from self._user_turn(rng.choice(LONG_RECIPES if long else SHORT_RECIPES), rng, chat)
        follow_ups = LONG_FOLLOW_UPS if long else SHORT_FOLLOW_UPS
        yield from self._turns(rng, chat, follow_ups, rng.choice(_ANSWER_TEMPERATURES))

    def answer(self, prompt: Sequence[int], rng: random.Random) -> Script:
        """The model answers the prompt, and then chats on. Only the first answer to a prompt is greedy."""
        temperature = _ANSWER_TEMPERATURES[-1] if tuple(prompt) in self._answered else 0.0
        self._answered.add(tuple(prompt))
        yield from _force(prompt)
        yield from self._turns(rng, self.formats[0], SHORT_FOLLOW_UPS, temperature)

    def replay(self, transcript: Transcript) -> Script:
        """The model reads a transcript, and then writes on for as long as its batch needs."""
        self._answered.add(transcript.tokens[: transcript.in_answer.index(True)])
        yield from _force(
            [Answered(token) if is_answer else token for token, is_answer in zip(*transcript, strict=True)]
        )
        while True:
            yield Draw(_PROMPT_TEMPERATURE, may_stop=False)

    def skip(self, prompt: Sequence[int], rng: random.Random) -> Script:
        """The model reads the prompt and leaves it unanswered. Then it asks a question of its own, and chats on."""
        chat = self.formats[0]
        yield from _force([*prompt, *chat.before_prompt])
        yield from self._user_turn(rng.choice(SHORT_RECIPES), rng, chat)
        yield from self._turns(rng, chat, SHORT_FOLLOW_UPS, 0.0)

    def _turns(self, rng: random.Random, chat: ChatFormat, follow_ups: Sequence[str], temperature: float) -> Script:
        """Answers and follow-up prompts in turn, without end. `temperature` is for the first answer."""
        while True:
            yield from self._sample(_ANSWER_TOKENS, Draw(temperature, may_stop=True, is_answer=True))
            yield from _force(chat.before_prompt)
            yield from self._user_turn(rng.choice(follow_ups), rng, chat)
            temperature = rng.choice(_ANSWER_TEMPERATURES)

    def _user_turn(self, recipe: str, rng: random.Random, chat: ChatFormat) -> Script:
        while "{" in recipe:  # a word may name further words
            recipe = re.sub(r"\{(\w+)\}", lambda match: rng.choice(WORDS[match[1]]), recipe)
        for text, limit, plus in _RECIPE_PART.findall(recipe):
            yield from _force(self._encode(text))
            if limit:
                length = rng.randint(int(limit) // 2, int(limit)) if plus else int(limit)
                yield from self._sample(length, Draw(_PROMPT_TEMPERATURE, may_stop=not plus))
        yield from _force(chat.before_answer)

    def _sample(self, length: int, draw: Draw) -> Script:
        """Samples until a stop token, which is not appended, or the first end of a sentence after `length` tokens.

        It also ends once the text is in a loop, from which the head would learn little.
        """
        ngram: tuple[int, ...] = ()
        ngram_counts: collections.Counter[tuple[int, ...]] = collections.Counter()
        for count in itertools.count(1):
            token = yield draw
            ngram = (*ngram, token)[-_LOOP_NGRAM:]
            ngram_counts[ngram] += 1
            if token in self.stop_tokens or count >= length + _GRACE_TOKENS or ngram_counts[ngram] > 2:
                return
            if count >= length and self._tokenizer.decode([token]).endswith((".", "?", "!", "\n")):
                return

    def _encode(self, text: str) -> list[int]:
        """Tokenizes as in the middle of a text. Some tokenizers put a space before the start of one."""
        newline = self._tokenizer.encode("\n", add_start=False)
        tokens = self._tokenizer.encode(f"\n{text}", add_start=False)
        if tokens[: len(newline)] == newline:
            return tokens[len(newline) :]
        return self._tokenizer.encode(text, add_start=False)


def _force(tokens: Sequence[int]) -> Script:
    for token in tokens:  # noqa: UP028 - a list's iterator has no `send`
        yield token


def _split_template(template: ChatTemplate | None, variables: Mapping[str, bool]) -> tuple[str, str, str]:
    """The texts of a `ChatFormat`."""
    if template is None:
        return "", "\n", "\n\n"
    roles = ("user", "assistant", "user")
    messages = [{"role": role, "content": mark} for role, mark in zip(roles, _PLACEHOLDERS, strict=True)]
    around_one = re.split(f"[{_PLACEHOLDERS}]", template.render(messages[:1], variables=variables))
    around_three = re.split(f"[{_PLACEHOLDERS}]", template.render(messages, variables=variables))
    if len(around_one) != 2 or len(around_three) != 4:
        raise Error("The model's chat template does not write each message once. Mend it in the checkpoint.")
    return around_one[0], around_one[1], around_three[2]


def _options(text: str) -> list[str]:
    """Splits a list at each `|`. A line break in the source is only layout; a real one is written as an escape."""
    return [option.strip(" \n").replace("\\n", "\n") for option in text.split("|")]


WORDS = {
    "topic": _options("""
        bees | volcanoes | jazz | the Roman Empire | inflation | vaccines | solar power | chess | football | the Moon |
        coffee | railways | democracy | climate change | sleep | genetics | poetry | Japan | Brazil | Egypt | Canada |
        India | the Second World War | cinema | gardening | remote work | black holes | machine learning | taxes |
        oceans | cooking | architecture | basketball | the internet | friendship | electric cars | dinosaurs | tennis |
        the Renaissance | nutrition | banking | elections | earthquakes | television | the Olympic Games | religion |
        photography | farming | start-ups | human rights | chemistry | quantum physics | pop music | schools | rivers |
        marketing | philosophy | hospitals | video games | the French Revolution | travel | wildlife | privacy | theatre
    """),
    "name": _options("""
        Anna | Tom | Maria | James | Priya | Omar | Lucy | Chen | Sam | Elena | David | Kofi | Sarah | Mark | Yuki |
        Peter | Nina | Carlos | Emily | Jack | Fatima | Ben | Olga | Henry
    """),
    "number": [str(number) for number in (*range(2, 21), 24, 25, 30, 36, 40, 45, 50, 60, 75, 80, 100, 120, 250, 600)],
    "year": [str(year) for year in range(1850, 2024)],
    "place": _options("""
        London | New York | Texas | Paris | Sydney | Chicago | Berlin | Scotland | California | Kenya | Moscow | Spain |
        Florida | Beijing | Manchester | Washington | Mexico | Italy | Toronto | South Africa
    """),
    "language": _options("German | French | Spanish | Italian | Portuguese | Dutch"),
    "foreign": _options("""
        Die Regierung hat | Der Mann | Das ist | Am Montag | Wir haben | In der Stadt | Nach Angaben der | Es gibt |
        Im vergangenen Jahr | Sie sagte, dass | Le gouvernement a | Nous avons | Il y a | Les enfants | Selon le |
        El presidente | Los estudiantes | En la ciudad | Il governo ha | Ontem, o | De politie heeft
    """),
    "code": _options("Python | Python | Python | JavaScript | C++ | Java | SQL | Rust | Bash"),
    "ask": _options("""
        What is | What are | What was the | Who was | Who is the | Who wrote | Who played | Who won the | When did |
        When was the | Where is | Where does | Why do | Why is | How do I | How does | How many | How can | Which |
        Is it
    """),
    "form": _options("""
        a short story | a poem | an email | a blog post | a letter | an essay | a speech | a review | a dialogue |
        an outline | a headline and a paragraph | a product description | a lesson plan | a list of tips
    """),
    "role": _options("""
        a doctor | a pirate | a teacher | a travel guide | a detective | an engineer | a chef | a historian | a coach |
        a lawyer | a robot | a translator | a poet | a scientist | an old tree | a shopkeeper
    """),
    "text": _options("""
        Police in {place} said on Tuesday that | A {number}-year-old woman from {place} has | {place} (AP) -- |
        A new study of {topic} has found that | Officials in {place} have announced | A court in {place} heard how |
        The manager said after Saturday's match that | The company said on Friday that | The actor, {number}, was |
        A father of two who | Residents of {place} were | The president | The history of {topic} began |
        In {year}, | The film was released in {year} and | The song was written by | {name} was born in {year} in |
        The {year} season was | The series follows | The city of | The Act of {year} | Research on {topic} |
        Dear {name},\\n\\nI am writing | Hi {name},\\n\\n | When {name} arrived in {place}, | Abstract: We
    """),
    "task": _options("""
        Summarize the text. | Summarize this in three sentences. | Give a short summary. | What are the main points? |
        List the names, places and dates in the text. | Put the key facts into JSON. | Rewrite it more simply. |
        Correct any mistakes in the text. | Write a title and an abstract for it. | What happened, and why? |
        According to the text, who<20> | Based on the passage, what<20> | Question: when<20> | where<16> | who<16> |
        {ask}<24> | Make a table of the facts. | Rewrite it in a formal tone.
    """),
    "lead": _options("""
        Summarize: | Summarize the following article: | Please give a summary of this:\\n\\n | TL;DR please.\\n |
        Read this and tell me the main points.\\n\\n | Rewrite the following text:\\n\\n | Extract the key facts:\\n
    """),
}

SHORT_RECIPES = _options("""
    <48> | {ask}<24> | {ask}<24> | {ask}<16> | Tell me about {topic}. | Explain how<32> | Describe<32> |
    I have a question about {topic}.<32> | What is the link between {topic} and {topic}? | Compare<32> |
    Give me {number} ideas for<20> | Can you help me<40> | Discuss the effects of {topic} on<20> |
    Write {form} about {topic}. | Write {form} that<40> | Draft {form} for<32> | Suppose that<48> |
    Pretend you are {role}.<40> | Act as {role} and<40> | Here is a riddle:<48> | If<48> |
    {name} has {number}<40+> How many<20> | {name} buys {number}<40+> How much<20> |
    A shop sells {number}<32+> What is the total<20> | There are {number}<40+> How many<20> |
    {name} earns ${number}<40+> How much<20> | Solve for x:<24> | Find the<40> | What is the probability<40> |
    Write a {code} function that<32> | Write a {code} program to<32> | Implement<40> |
    Fix the bug in this code:\\n\\n```python\\ndef<64+>\\n``` |
    Translate into English: {foreign}<28+> | Translate this text to English.\\n\\n{foreign}<32+> |
    What does this mean in English? {foreign}<24+> | Translate from English to {language}: {text}<20+> |
    {lead} {text}<80+> | {text}<72+>\\n\\n{task}
""")
LONG_RECIPES = _options("""
    {lead} {text}<360+> | {lead} {text}<240+>\\n\\n{text}<240+> | {text}<420+>\\n\\n{task} |
    {text}<130+>\\n{text}<130+>\\n{text}<130+>\\n{text}<130+>\\n{task} | {text}<150+>\\n{text}<150+>\\n{task}
""")
SHORT_FOLLOW_UPS = [
    *SHORT_RECIPES,
    *_options("<32> | Can you<24> | Tell me more. | Why? | Now make it shorter. | Give an example."),
]
LONG_FOLLOW_UPS = ["{task}"]
_COMPLETE_TASKS = [task for task in WORDS["task"] if "<" not in task]
