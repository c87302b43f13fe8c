"""Token sets for tests, and a tokenizer that needs no download."""

import functools
from unittest import mock

import shardflow as sf
from shardflow.catalog.tokens import format

EOS = "<|end|>"
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
WORDS = ["shard", "rank", "batch", "epoch", "token", "row", "lane", "mix", "naïve", "猫"]


def text(number, words=None):
    count = 1 + number * 7 % 23 if words is None else words
    return " ".join(WORDS[(number + place * place) % len(WORDS)] for place in range(count)) + f" {number}"


@functools.cache
def trained(size=300):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=[EOS], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(map(text, range(50)), trainer)
    return tokenizer


def tokenizer_folder(folder, size=300):
    """As a model's is saved."""
    folder.mkdir(parents=True, exist_ok=True)
    trained(size).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(f'{{"eos_token": "{EOS}"}}')
    return folder


def chat_model(folder):
    """A tiny one, with its tokenizer and a chat template."""
    import transformers

    (tokenizer_folder(folder) / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=300, **sizes)).save_pretrained(folder)
    return folder


def as_given(sample):
    return sample


def token_set(folder, documents, sample_tokens=16, **options):
    """Of dicts with "input_ids". Small samples make rows and documents cross their edges."""
    with mock.patch.object(format, "SAMPLE_TOKENS", sample_tokens):
        sf.tokenize(documents, folder, as_given, **options)
    return folder


def counting(lengths, first=1):
    """Documents whose tokens are all different, and whose key is their first token."""
    documents = []
    for length in lengths:
        documents.append({"__key__": str(first), "input_ids": list(range(first, first + length))})
        first += length
    return documents


def pieces(row, field="input_ids"):
    """A row's values, by document."""
    segments = row["segment_ids"]
    return [row[field][segments == number].tolist() for number in range(1, int(segments.max()) + 1)]
