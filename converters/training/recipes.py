"""How the model is led to write its own prompts: a few words of ours, which it carries on.

A recipe is a user's turn. `{name}` stands for one of `WORDS[name]`. `<N>` lets the model write up to about N tokens,
and `<N+>` makes it write that many, even if it would rather end its turn.
"""


def _options(text: str) -> list[str]:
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

SHORT = _options("""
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
LONG = _options("""
    {lead} {text}<360+> | {lead} {text}<240+>\\n\\n{text}<240+> | {text}<420+>\\n\\n{task} |
    {text}<130+>\\n{text}<130+>\\n{text}<130+>\\n{text}<130+>\\n{task} | {text}<150+>\\n{text}<150+>\\n{task}
""")
AFTER_SHORT = [*SHORT, *_options("<32> | Can you<24> | Tell me more. | Why? | Now make it shorter. | Give an example.")]
AFTER_LONG = ["{task}"]
WHOLE_TASKS = [task for task in WORDS["task"] if "<" not in task]
