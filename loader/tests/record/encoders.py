"""Records the ids that Hugging Face's `tokenizers` gives on small WordPiece and Unigram vocabularies.

    pip install protobuf sentencepiece "tokenizers<1"
"""

import json
import random
import tempfile
from pathlib import Path
from typing import Any

import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

DATA = Path(__file__).parent.parent / "data"
NORMAL, UNKNOWN, CONTROL = 1, 2, 3
MARK = "\u2581"
KNOWN = [
    "Hello world, it's  they'RE unaffable 3.14 a1b22 $a+b<=c^~|d ((x))_y `z` ##a a##b",
    "  Caf\u00e9 cafe\u0301 \u00c5ngstr\u00f6m \u0130stanbul \u039f\u0394\u039f\u03a3 stra\u00dfe \u0301x \ufb01ne",
    "\u4f60\u597d\uff0c\u4e16\u754cok\u3002 \u3053\u304c \ud55c\uad6d \u0928\u092e\u0938\u094d\u0924\u0947 \u00bfsi\u2014no",
    "tab\tline\r\nnul\x00l so\u00adft \ufffdx \ue000y a\u00a0b\u3000c\u2028d\x85e\x0bf a\u200db end ",
    f"\uff45\u0301 \uff45\u0301\u0301 \uff45\uff45 a{MARK}b {MARK}a {MARK}{MARK} \U0002b820\U0002b920a",
]
# The vocabularies lack some of these characters.
TEXTS = [*KNOWN, "", " ", "a\U0001f600\U0001f600b \U0001f600 \u0416 world\u0416", "a" * 100, "a" * 101, "\u00e9" * 100]
QUERY, DOCUMENT = "Hello world", "unaffable caf\u00e9"
RULES = {
    "\t": " ", "\n": " ", "\r": " ", "\u00a0": " ", "\u3000": " ", "\x0b": "", "\ufb01": "fi", "\uff0c": ",",
    "\uff45": "e", "\uff45\u0301": "\u00e9", "e\u0301": "\u00e9",
}  # fmt: skip
Keys = dict[str, Any]


def pieces(words: list[str], dice: random.Random) -> list[str]:
    """Every character, and about half of the longer runs."""
    runs = {word[at : at + size] for word in words for at in range(len(word)) for size in range(1, 5)}
    return [run for run in sorted(runs) if len(run) == 1 or dice.random() < 0.5]


def case(tokenizer: Tokenizer, variant: Keys) -> Keys:
    pair = tokenizer.encode(QUERY, DOCUMENT)
    document = [at for at, sequence in enumerate(pair.sequence_ids) if sequence == 1]
    return {
        "variant": prefixed(variant),
        "ids": [tokenizer.encode(text).ids for text in TEXTS],
        "pair": pair.ids,
        "document": [document[0], document[-1] + 1],
    }


def prefixed(keys: Keys) -> Keys:
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def record(name: str, keys: Keys, cases: list[Keys]) -> None:
    assert len({str(case["ids"]) for case in cases}) == len(cases), "two variants give the same ids"
    first = {"texts": TEXTS, "query": QUERY, "document": DOCUMENT, "keys": prefixed(keys)}
    lines = [json.dumps(line, separators=(",", ":")) for line in [first, *cases]]
    (DATA / f"{name}.jsonl").write_text("\n".join(lines) + "\n")


def wordpiece() -> None:
    flags = [(True, None), (False, None), (True, False), (False, True)]
    cleaners = [normalizers.BertNormalizer(lowercase=lower, strip_accents=strip) for lower, strip in flags]
    splitter, dice = pre_tokenizers.BertPreTokenizer(), random.Random(0)
    cleaned = " ".join(cleaner.normalize_str(" ".join(KNOWN)) for cleaner in cleaners)
    words = [word for word, _ in splitter.pre_tokenize_str(cleaned)]
    # GGUF cannot tell a later piece that starts with the mark from a first piece.
    later = [piece for piece in pieces(words, dice) if piece == MARK or not piece.startswith(MARK)]
    special, first = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"], pieces(words, dice)
    ids = {token: id for id, token in enumerate([*special, *first, *(f"##{piece}" for piece in later)])}
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = splitter
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    cases = []
    for (lower, strip), cleaner in zip(flags, cleaners, strict=True):
        tokenizer.normalizer = cleaner
        stripping = {} if strip is None else {"normalizer.strip_accents": strip}
        cases.append(case(tokenizer, {"normalizer.lowercase": lower} | stripping))
    keys = {
        "model": "bert",
        "tokens": [*special, *(MARK + piece for piece in first), *later],
        "token_type": [CONTROL] * 4 + [NORMAL] * (len(ids) - 4),
        "unknown_token_id": 1,
        "bos_token_id": 2,
        "seperator_token_id": 3,
    }
    record("wordpiece", keys, cases)


def charsmap() -> bytes:
    def points(text: str) -> str:
        return " ".join(f"{ord(character):X}" for character in text)

    with tempfile.TemporaryDirectory() as folder:
        rules = Path(folder, "rules.tsv")
        rules.write_text("".join(f"{points(old)}\t{points(new)}\n" for old, new in RULES.items()))
        model = sentencepiece.SentencePieceNormalizer(rule_tsv=str(rules)).serialized_model_proto()
    return bytes(ModelProto.FromString(model).normalizer_spec.precompiled_charsmap)


def unigram() -> None:
    rules, dice = charsmap(), random.Random(0)
    normalizer = normalizers.Precompiled(rules)
    words = [MARK + word for word in normalizer.normalize_str(" ".join(KNOWN)).replace(MARK, " ").split()]
    # Scores are few, so that cuts tie. "H" is known only inside longer pieces.
    normal = [(piece, -dice.randint(4, 12) / 2) for piece in pieces(words, dice) if piece != "H"]
    scored = [(token, 0.0) for token in ["<s>", "<pad>", "</s>", "<unk>"]] + normal
    tokenizer = Tokenizer(models.Unigram(scored, unk_id=3))
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    spaced, bare = (pre_tokenizers.Metaspace(prepend_scheme=scheme) for scheme in ("always", "never"))
    collapsed = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), spaced])
    variants: list[tuple[Any, Any, Keys]] = [
        (normalizer, collapsed, {}),
        (normalizer, spaced, {"remove_extra_whitespaces": False}),
        (normalizer, bare, {"remove_extra_whitespaces": False, "add_space_prefix": False}),
        (normalizers.Sequence([]), collapsed, {"precompiled_charsmap": None}),
    ]
    cases = []
    for cleaner, splitter, variant in variants:
        tokenizer.normalizer, tokenizer.pre_tokenizer = cleaner, splitter
        cases.append(case(tokenizer, variant))
    keys = {
        "model": "t5",
        "tokens": [token for token, _ in scored],
        "scores": [score for _, score in scored],
        "token_type": [CONTROL] * 3 + [UNKNOWN] + [NORMAL] * len(normal),
        "precompiled_charsmap": list(rules),
        "add_space_prefix": True,
        "remove_extra_whitespaces": True,
        "bos_token_id": 0,
        "eos_token_id": 2,
        "unknown_token_id": 3,
        "add_bos_token": True,
        "add_eos_token": True,
        "add_sep_token": True,
    }
    record("unigram", keys, cases)


if __name__ == "__main__":
    wordpiece()
    unigram()
