"""The train-drafter command."""

import copy
import dataclasses
import json
import random
import re
import shutil
import subprocess
from unittest import mock

import pytest
import torch

import litert_executor as lx
from converters.checkpoint.source import find_checkpoint
from converters.training import generation, teacher
from converters.training.corpus import Corpus, read_text
from converters.training.distillation import DraftChains, Score, Soap, Trainer
from converters.training.generation import DataGenerator
from converters.training.initialization import Donor, new_head, token_translator, transfer_head
from converters.training.pipeline import Job, fits_unchanged, train
from converters.training.reads import choose_reads
from converters.training.scripts import LONG_RECIPES, SHORT_FOLLOW_UPS, WORDS, Draw, Scripts
from converters.training.teacher import CALIBRATION_TOKENS, MainModel, Teacher
from drafters import head_file
from drafters.head_file import HeadFile, Reads
from drafters.mtp_head import Head
from litert_executor.text.tokenizer import JsonTokenizer
from tests import heads, tiny
from tests.command import COMMAND, refusal, run
from tests.waiting import wait_for


@pytest.mark.extended
def test_killed_training_resumes_with_its_text_and_its_steps(converted, grouped, tmp_path):
    (tmp_path / "p.jsonl").write_text('{"prompt": "our own <|im_end|> traffic"}\n')
    head, work = tmp_path / "head.safetensors", tmp_path / "head.safetensors.training"
    arguments = ["train-drafter", grouped.checkpoint, "-o", head, "--minutes", "0.3", "--prompts", tmp_path / "p.jsonl"]
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.DEVNULL) as killed:
        wait_for(lambda: list(work.glob("job.json")))
        assert "Another run" in refusal(*arguments)
        wait_for(lambda: list(work.glob("fitting.safetensors")))
        killed.kill()
    assert not head.exists()

    (work / "training.lock").unlink()  # as some versions of filelock do
    corpus = Corpus(work)
    first = read_text(corpus.training[0], heads.CPU).tokens.tolist()
    assert grouped.tokenizer.decode(first).startswith("<|im_start|>user\nour own <|im_end|> traffic<|im_end|>\n")
    assert first.index(1) > len("our own <|im_end|> traffic")  # the user's text stayed text
    assert "another --prompts file" in refusal(*arguments[:-2])
    assert "another checkpoint" in refusal("train-drafter", converted["sharp"].checkpoint, *arguments[2:])

    out, err = run(*arguments)
    assert f"Going on from the {corpus.tokens:,} tokens" in err
    steps = [int(number.replace(",", "")) for number in re.findall(r"Step ([\d,]+), .*% at depth 1", err)]
    assert 0 < steps[0] < steps[-1] and re.search(r"expect \d\.\d\d tokens a pass.*times the speed", err)
    assert (out, sorted(path.name for path in tmp_path.iterdir())) == ("", ["head.safetensors", "p.jsonl"])
    assert HeadFile.read(head).fingerprint == HeadFile.read(grouped.head).fingerprint


def test_resumed_trainer_takes_the_very_steps_of_one_that_never_stopped(grouped, tmp_path):
    checkpoint = heads.opened(grouped.checkpoint)
    model = MainModel(checkpoint)
    corpus = heads.write_corpus(checkpoint, tmp_path / "work", texts=48, length=32)

    def head_and_trainer():
        head = new_head(model, heads.whole_layers(checkpoint), corpus, inner_size=32)
        return head, Trainer(head, model, corpus, tmp_path / "saved", heads.CPU)

    untrained, _ = head_and_trainer()
    head, first = head_and_trainer()
    for _ in range(2):
        first.step(1)
    first.save()
    resumed_head, resumed = head_and_trainer()
    first.step(1)
    resumed.step(1)
    torch.testing.assert_close(resumed_head.state_dict(), head.state_dict(), rtol=0, atol=1e-6)
    assert resumed.steps == 3 and not torch.allclose(head.project.weight, untrained.project.weight)


def test_model_of_one_layer_without_a_template_gets_a_head_from_its_users_text_and_another_models_head(
    converted, tmp_path
):
    (tmp_path / "notes").write_text("The ferry crosses the river twice a day. " * 3, encoding="utf-16")
    donor = converted["grouped"]
    flags = ["-o", tmp_path / "head", "--minutes", 0.1, "--text", tmp_path / "notes", "--from", donor.head]
    _, err = run("train-drafter", converted["sharp"].checkpoint, *flags, cwd=donor.checkpoint.parent)
    sizes = HeadFile.read(tmp_path / "head").sizes
    assert (sizes.reads.layers, sizes.projects) == ((0,), True) and re.search(r"will write about [\d,]+ tokens", err)


def test_passages_cover_a_users_text_and_fit_their_room(grouped):
    scripts, text = Scripts(heads.opened(grouped.checkpoint)), "".join(f"<|im_end|>{number} " for number in range(300))
    assert all(
        f">{number} " in "".join(grouped.text(one[:-1]) for one in scripts.prompts_about(text, 2000))
        for number in (0, 150, 298)
    )
    assert {(len(prompt) <= 300, prompt.count(1)) for prompt in scripts.prompts_about(text, 300)} == {(True, 1)}


def test_head_whose_own_model_is_needed_and_cannot_be_had_is_refused(grouped):
    head = HeadFile.read(grouped.head)
    with pytest.raises(lx.Error, match="needs that model, no such folder, which cannot be had"):
        Donor.of(dataclasses.replace(head, source="no such folder"))
    with pytest.raises(lx.Error, match="whose weights have changed"):
        Donor.of(dataclasses.replace(head, source=str(grouped.checkpoint), fingerprint="other"))


def test_head_transferred_to_a_model_with_shuffled_channels_drafts_as_it_did(grouped, tmp_path):
    """The second model computes the same function, so linear maps can carry all of the head over."""
    shuffled = copy.deepcopy(grouped.model)
    order = torch.randperm(48, generator=torch.Generator().manual_seed(0))
    for name, weight in shuffled.named_parameters():
        is_output = name.endswith(("o_proj.weight", "down_proj.weight"))
        weight.copy_(weight[order] if is_output or weight.ndim == 1 else weight[:, order])
    shuffled.save_pretrained(tmp_path / "shuffled")
    grouped.tokenizer.save_pretrained(tmp_path / "shuffled")
    donor = Donor(HeadFile.read(grouped.head), heads.opened(grouped.checkpoint))
    single_heads = Reads((0, 0, 1, 1), (1, 0, 1, 0), 1)
    accepted = {}
    for name, folder, reads in (("own", grouped.checkpoint, None), ("other", tmp_path / "shuffled", single_heads)):
        checkpoint = heads.opened(folder)
        model = MainModel(checkpoint)
        corpus = heads.write_corpus(checkpoint, tmp_path / name, 200, 32, reads=reads)
        head = model.load_head(donor.head) if name == "own" else transfer_head(donor, model, reads, corpus)
        corpus.held_out += corpus.training  # nothing is trained here, and the nine held-out texts alone are too noisy
        accepted[name] = Trainer(head, model, corpus, tmp_path / "unsaved", heads.CPU).score().tokens_per_pass - 1
    assert accepted["other"] > 0.7 * accepted["own"] > 0.07


def test_head_is_reused_unchanged_only_for_a_model_with_the_same_tokens(grouped):
    checkpoint = heads.opened(grouped.checkpoint)
    model = MainModel(checkpoint)
    head = model.head_file(Head.from_file(HeadFile.read(grouped.head)), "tiny")
    assert fits_unchanged(head, checkpoint, model)
    model.tokenizer = JsonTokenizer(tiny.byte_fallback_tokenizer().backend_tokenizer.to_str().encode())
    assert not fits_unchanged(head, checkpoint, model)


def test_token_is_translated_to_another_tokenizer():
    ours, other = (
        JsonTokenizer(one.backend_tokenizer.to_str().encode())
        for one in (tiny.byte_level_tokenizer(), tiny.byte_fallback_tokenizer())
    )
    translate, lead = token_translator(ours, other), other.encode("\n", add_start=False)
    for token in ours.encode("the user of the ferry", add_start=False):
        assert other.decode(lead + translate(token)) == "\n" + ours.decode([token])
    assert [token_translator(ours, ours)(token) for token in range(266)] == [[token] for token in range(266)]


def test_score_is_that_of_the_best_tree_of_four_rows():
    ranks = torch.tensor([[0, 0, 0, 9], [0, 0, 5, 9], [0, 7, 0, 0], [1, 0, 0, 0], [1, 9, 9, 9]])
    assert Score(ranks).acceptance == [3 / 5, 2 / 3, 1 / 2, 0]
    assert Score(ranks).tokens_per_pass == 1 + (3 + 2 + 2) / 5


@pytest.mark.parametrize("kind", ["grouped", "ministral3", "lfm3", "qwen3_5"])
def test_teacher_prefills_in_chunks_as_transformers_does(converted, kind, monkeypatch):
    monkeypatch.setattr(teacher, "quantize_linears", lambda *arguments: None)
    model = converted[kind]
    texts = [tiny.random_tokens(9) + tiny.random_tokens(21, seed) for seed in range(2)]  # the first chunk runs once
    batch = Teacher(heads.opened(model.checkpoint, whole=False), texts[0], heads.CPU)
    batch.start_batch(2, 30)
    chunks = [batch.forward([text[start:end] for text in texts]) for start, end in ((0, 9), (9, 10), (10, 30))]
    expected = model.model.model(torch.tensor(texts)).last_hidden_state
    torch.testing.assert_close(
        torch.cat([chunk.expand(2, -1, -1) for chunk in chunks], dim=1), expected, atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(
    ("flags", "lines", "cause"),
    [
        ([], ['{"prompt": "a"}', "", "{"], "Line 3 of"),
        ([], ['{"turns": ["a"]}', '{"turns": []}'], "Line 2 of"),
        ([], ['{"prompt": "a"}', '{"prompt": "\\ud800"}'], "Line 2 of"),
        ([], ['{"prompt": "a"}', json.dumps({"prompt": "x" * 3000})], "prompt on line 2 has 3,0"),
        (["--text", "missing"], [], "missing cannot be read"),
        (["--text", "p"], [], "holds no text"),
        (["--from", "missing"], [], "no head file"),
        (["--minutes", "0"], [], "--minutes must be"),
        (["--minutes", "nan"], [], "--minutes must be"),
        (["--minutes", "1e-9"], [], "Give more --minutes"),
        (["-o", "no/folder/head"], [], "cannot be written"),
        (["-o", "."], [], "not a file"),
        (["-o", "p"], ['{"prompt": "a"}'], "an input"),
    ],
)
def test_bad_input_is_refused_before_training_and_leaves_nothing(grouped, tmp_path, flags, lines, cause):
    (tmp_path / "p").write_text("\n".join(lines))
    prompts = ["--prompts", "p"] if lines else []
    assert cause in refusal("train-drafter", grouped.checkpoint, "-o", "head", *prompts, *flags, cwd=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["p"]


@pytest.mark.parametrize("job", ["train-drafter", "convert"])
def test_output_never_replaces_a_file_of_the_checkpoint(grouped, tmp_path, job):
    folder = shutil.copytree(grouped.checkpoint, tmp_path / "checkpoint")
    assert "part of the checkpoint" in refusal(job, folder, "-o", "model.safetensors", cwd=folder)
    assert (folder / "model.safetensors").read_bytes() == (grouped.checkpoint / "model.safetensors").read_bytes()


def test_held_out_texts_answer_no_prompt_that_is_trained_on(grouped, tmp_path):
    checkpoint = heads.opened(grouped.checkpoint)
    scripts, corpus = Scripts(checkpoint), Corpus(tmp_path)
    prompts = [scripts.chat_tokens(f"{number:02}") for number in range(30)]
    generator = DataGenerator(
        Teacher(checkpoint, prompts[0], heads.CPU), scripts, prompts, heads.whole_layers(checkpoint), 256
    )

    def stop_after_one_batch(seconds, tokens):
        if corpus.batches:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        generator.fill(corpus, 600, stop_after_one_batch, None)
    trained, held_out = (
        {prompts.index(read_text(entry, heads.CPU).tokens[: len(prompts[0])].tolist()) for entry in entries}
        for entries in (corpus.training, corpus.held_out)
    )
    assert held_out and len(trained) > 5 and not held_out & trained


def test_reused_head_gets_other_training_data_than_it_has_learned(grouped, tmp_path):
    (tmp_path / "inputs.json").write_text('{"texts": [], "prompts": []}')

    def first_texts(start):
        job = Job("tiny", tmp_path / "head", tmp_path, 10, start, mock.Mock())
        with mock.patch.object(Corpus, "add", side_effect=KeyboardInterrupt) as add, pytest.raises(KeyboardInterrupt):
            train(find_checkpoint(grouped.checkpoint), job)
        return {tuple(text) for text in add.call_args.args[0]["tokens"].tolist()}

    with mock.patch.object(generation, "_FIRST_BATCH_SIZE", 3), mock.patch("torch.set_flush_denormal"):
        learned, again, later = map(first_texts, (None, None, HeadFile.read(grouped.head)))
    assert learned == again and not learned & later


def test_long_system_prompt_leaves_room_for_answers_is_not_trained_on_and_thinking_alternates(grouped, tmp_path):
    folder = shutil.copytree(grouped.checkpoint, tmp_path / "checkpoint")
    system = "be good " * 30
    (folder / "chat_template.jinja").write_text(
        f"{system}{{{{ 'quick' if enable_thinking is false else 'think' }}}}{grouped.tokenizer.chat_template}"
    )
    checkpoint = heads.opened(folder)
    corpus = Corpus(tmp_path)
    scripts = Scripts(checkpoint)
    reads = heads.whole_layers(checkpoint)
    prefixes = [chat.prefix for chat in scripts.formats]
    assert [grouped.text(prefix)[len(system) :][:5] for prefix in prefixes] == ["think", "quick"]
    teacher = Teacher(checkpoint, scripts.calibration_tokens()[:CALIBRATION_TOKENS], heads.CPU)

    def stop_after_three_batches(seconds, tokens):
        if corpus.batches == 3:
            raise KeyboardInterrupt

    with mock.patch.multiple(generation, _FIRST_BATCH_SIZE=6, _MAX_BATCH_SIZE=6), pytest.raises(KeyboardInterrupt):
        DataGenerator(teacher, scripts, [], reads, 420).fill(corpus, 600, stop_after_three_batches, None)
    first, last = (read_text(corpus.training[at], heads.CPU) for at in (0, -1))
    assert [text.tokens[: text.prefix_length].tolist() for text in (first, last)] == prefixes
    assert corpus.tokens == 6 * (2 * 168 + 420 - len(prefixes[0])) and corpus.answer_tokens > 100

    model = MainModel(checkpoint)
    chains = DraftChains(new_head(model, reads, corpus), model)
    with mock.patch.object(chains, "run", wraps=chains.run) as run:
        chains.loss([chains.project(first)], 1000)
    assert run.call_args.args[1].min() == len(prefixes[0])


def test_folder_in_the_way_is_left_alone(grouped, tmp_path):
    (tmp_path / "head.training").mkdir()
    (tmp_path / "head.training" / "notes").write_text("mine")
    assert "in the way" in refusal("train-drafter", grouped.checkpoint, "-o", tmp_path / "head")
    assert [path.name for path in (tmp_path / "head.training").iterdir()] == ["notes"]


@pytest.mark.parametrize("kind", ["grouped", "llama3"])
def test_conversations_have_the_tokens_that_the_chat_template_gives(converted, kind):
    model = converted[kind]
    scripts = Scripts(heads.opened(model.checkpoint))
    script = scripts.answer(scripts.chat_tokens("hi"), random.Random(0))
    tokens = []
    item = next(script)
    while not isinstance(item, Draw):
        tokens.append(item)
        item = script.send(item)
    assert item.is_answer
    assert tokens == model.chat_tokens("hi")


def test_every_recipe_can_be_filled_in():
    everything = [*SHORT_FOLLOW_UPS, *LONG_RECIPES, *(word for words in WORDS.values() for word in words)]
    for recipe in everything:
        assert not set("{}<>") & set(re.sub(rf"\{{({'|'.join(WORDS)})\}}|<\d+\+?>", "", recipe))


@pytest.mark.slow
def test_copying_layers_of_the_demo_model_are_found():
    model = heads.opened(find_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct").folder)
    assert choose_reads(model) == head_file.read_head("HuggingFaceTB/SmolLM2-135M-Instruct").sizes.reads


def test_optimizer_solves_a_badly_conditioned_problem_that_adam_does_not():
    torch.manual_seed(0)
    inputs = torch.randn(256, 16) * torch.logspace(0, -1, 16) @ torch.linalg.qr(torch.randn(16, 16)).Q
    truth, errors = torch.randn(8, 16), []
    for kind in ("soap", "adam"):
        weight = torch.nn.Parameter(torch.zeros(8, 16))
        soap, adam = Soap([("weight", weight)], 0.0), torch.optim.Adam([weight])
        for step in range(300):
            (inputs @ (weight - truth).T).square().mean().backward()
            adam.param_groups[0]["lr"] = rate = 0.1 * (1 - step / 300)
            soap.step(rate) if kind == "soap" else adam.step()
            weight.grad = None
        errors.append(float((weight.detach() - truth).norm()))
    assert errors[0] < 0.1 * errors[1]
