//! The splitters that files name. Each pattern is that of a published `tokenizer.json`.
//!
//! A new splitter is a row of [`SCHEMES`].

use super::splitter::Cut;
use crate::error::printable;
use crate::{Error, Result};

/// What a value of `tokenizer.ggml.pre` stands for.
pub struct Scheme {
    /// Its own name, then the names of others that behave alike.
    names: &'static [&'static str],
    /// The cuts in order. Each one cuts the results of the one before.
    pub cuts: &'static [Cut],
    /// Whether a word that is a token becomes that token, whatever the merges would make of it.
    pub whole_words: bool,
    /// Whether BOS is added, for a file that does not say.
    pub adds_bos: bool,
    /// Whether text is put in Unicode's composed form (NFC) first, for a file that does not say.
    pub composes: bool,
}

const CONTRACTION: &str = "'(?:[sSdDmMtT]|[lL][lL]|[vV][eE]|[rR][eE])";
const LINE_ENDS: &str = r"\s*[\r\n]+";
const LETTERS: &str = r"[^\r\n\p{L}\p{N}]?\p{L}+";
const SYMBOLS: &str = r" ?[^\s\p{L}\p{N}]+[\r\n]*";
const SYMBOLS_AND_SLASHES: &str = r" ?[^\s\p{L}\p{N}]+[\r\n/]*";

/// A word that ends where lower case turns to upper, and then `$suffix`.
macro_rules! cased_word {
    ($suffix:literal) => {
        concat!(
            r"(?:[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
            r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)",
            $suffix
        )
    };
}

const CASED_WITH_CONTRACTION: &str = cased_word!("(?:'(?:[sSdDmMtT]|[lL][lL]|[vV][eE]|[rR][eE]))?");

/// The letters that have case, as DeepSeek LLM's pattern lists them.
const DEEPSEEK_LETTERS: &str = concat!(
    r"\s?[A-Za-z\xB5\xC0-\xD6\xD8-\xF6\xF8-\u01BA\u01BC-\u01BF\u01C4-\u0293\u0295-\u02AF\u0370-\u0373\u0376\u0377",
    r"\u037B-\u037D\u037F\u0386\u0388-\u038A\u038C\u038E-\u03A1\u03A3-\u03F5\u03F7-\u0481\u048A-\u052F",
    r"\u0531-\u0556\u10A0-\u10C5\u13A0-\u13F5\u13F8-\u13FD\u1C90-\u1CBA\u1CBD-\u1CBF\u1D00-\u1D2B\u1D6B-\u1D77",
    r"\u1D79-\u1D9A\u1E00-\u1F15\u1F18-\u1F1D\u1F20-\u1F45\u1F48-\u1F4D\u1F50-\u1F57\u1F59\u1F5B\u1F5D",
    r"\u1F5F-\u1F7D\u1F80-\u1FB4\u1FB6-\u1FBC\u1FBE\u1FC2-\u1FC4\u1FC6-\u1FCC\u1FD0-\u1FD3\u1FD6-\u1FDB",
    r"\u1FE0-\u1FEC\u1FF2-\u1FF4\u1FF6-\u1FFC\u2102\u2107\u210A-\u2113\u2115\u2119-\u211D\u2124\u2126\u2128",
    r"\u212A-\u212D\u212F-\u2134\u2139\u213C-\u213F\u2145-\u2149\u214E\u2183\u2184\u2C00-\u2C7B\u2C7E-\u2CE4",
    r"\u2CEB-\u2CEE\u2CF2\u2CF3\uA640-\uA66D\uA680-\uA69B\uA722-\uA76F\uA771-\uA787\uA78B-\uA78E\uAB70-\uABBF",
    r"\uFB00-\uFB06\uFB13-\uFB17\uFF21-\uFF3A\uFF41-\uFF5A\u{10400}-\u{1044F}\u{104B0}-\u{104D3}",
    r"\u{104D8}-\u{104FB}\u{10C80}-\u{10CB2}\u{10CC0}-\u{10CF2}\u{118A0}-\u{118DF}\u{1E900}-\u{1E943}]+",
);
/// This is meant for Chinese and Korean, and takes in every script from U+0800 up to them.
const DEEPSEEK_SCRIPTS: Cut = Cut::Around(r"[\u0800-\u9FA5\uAC00-\uD7FF]+");
const HAN_AND_KANA: Cut = Cut::Around(r"[\u4E00-\u9FA5\u3040-\u30FF]+");
const SIGN_AND_LETTERS: &str = "[[:punct:]][A-Za-z]+";
const LETTERS_AFTER_NO_SIGN: &str = r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+";
const DEEPSEEK3: Cut = Cut::Words(&[SIGN_AND_LETTERS, LETTERS_AFTER_NO_SIGN, r" ?[\p{P}\p{S}]+[\r\n]*", LINE_ENDS]);
const BLOOM: Cut = Cut::Around(r" ?[^(\s|.,!?…。，、।۔،)]+");
const DIGIT: Cut = Cut::Around(r"\p{N}");
const THREE_DIGITS: Cut = Cut::Around(r"\p{N}{1,3}");
const GPT4O: Cut = Cut::Words(&[CASED_WITH_CONTRACTION, r"\p{N}{1,3}", SYMBOLS_AND_SLASHES, LINE_ENDS]);
const GPT2: Cut = Cut::Words(&["'(?:[sdmt]|ll|ve|re)", r" ?\p{L}+", r" ?\p{N}+", r" ?[^\s\p{L}\p{N}]+"]);
const LLAMA3: Cut = Cut::Words(&[CONTRACTION, LETTERS, r"\p{N}{1,3}", SYMBOLS, LINE_ENDS]);
const QWEN2: Cut = Cut::Words(&[CONTRACTION, LETTERS, r"\p{N}", SYMBOLS, LINE_ENDS]);
const PLAIN: Scheme = Scheme { names: &[], cuts: &[], whole_words: false, adds_bos: false, composes: false };

const SCHEMES: &[Scheme] = &[
    Scheme {
        names: &[
            "gpt-2",
            "phi-2",
            "mpt",
            "olmo",
            "jais",
            "trillion",
            "granite-docling",
            "exaone4",
            "gigachat",
            "a.x-4.0",
            "mellum",
            "jina-es",
            "jina-de",
            "jina-v1-en",
            "jina-v2-code",
            "jina-v2-de",
            "jina-v2-es",
            "modern-bert",
            "roberta-bpe",
        ],
        cuts: &[GPT2],
        ..PLAIN
    },
    Scheme {
        names: &["smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b", "mellum2"],
        cuts: &[DIGIT, GPT2],
        ..PLAIN
    },
    Scheme { names: &["qwen2", "deepseek-r1-qwen", "f2llmv2"], cuts: &[QWEN2], composes: true, ..PLAIN },
    Scheme {
        names: &[
            "stablelm2",
            "hunyuan",
            "megrez",
            "kormo",
            "solar-open",
            "grok-2",
            "bailingmoe",
            "bailingmoe2",
            "llada-moe",
        ],
        cuts: &[QWEN2],
        ..PLAIN
    },
    Scheme {
        names: &["qwen35"],
        cuts: &[Cut::Words(&[
            CONTRACTION,
            r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+",
            r"\p{N}",
            r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
            LINE_ENDS,
        ])],
        composes: true,
        ..PLAIN
    },
    Scheme {
        names: &["llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "lfm2", "jina-v5-nano"],
        cuts: &[LLAMA3],
        whole_words: true,
        adds_bos: true,
        ..PLAIN
    },
    Scheme { names: &["dbrx", "smaug-bpe", "chatglm-bpe"], cuts: &[LLAMA3], ..PLAIN },
    Scheme { names: &["glm4", "glm5"], cuts: &[LLAMA3], whole_words: true, ..PLAIN },
    Scheme {
        // llama.cpp gives `pixtral` Llama 3's pattern, which a faulty conversion of Mistral's tokenizer had.
        names: &["tekken", "pixtral"],
        cuts: &[Cut::Words(&[cased_word!(""), r"\p{N}", SYMBOLS_AND_SLASHES, LINE_ENDS])],
        whole_words: true,
        adds_bos: true,
        ..PLAIN
    },
    Scheme { names: &["gpt-4o", "llama4", "kanana2", "minimax-m2", "talkie"], cuts: &[GPT4O], ..PLAIN },
    Scheme { names: &["granite-embed-multi-97m"], cuts: &[GPT4O], whole_words: true, ..PLAIN },
    Scheme {
        names: &["deepseek-llm"],
        cuts: &[
            Cut::Around(r"[\r\n]"),
            Cut::Around(DEEPSEEK_LETTERS),
            Cut::Around(r"\s?[!-/:-~！-／：-～‘-‟\u3000-。]+"),
            Cut::Around(r"\s+$"),
            DEEPSEEK_SCRIPTS,
            Cut::Around(r"\p{N}+"),
        ],
        ..PLAIN
    },
    Scheme {
        names: &["deepseek-coder"],
        cuts: &[Cut::Around(r"[\r\n]"), Cut::Around(r"\s?\p{L}+"), Cut::Around(r"\s?\p{P}+"), DEEPSEEK_SCRIPTS, DIGIT],
        ..PLAIN
    },
    Scheme {
        names: &["deepseek-v3", "hunyuan-dense", "hy_v4", "joyai-llm"],
        cuts: &[THREE_DIGITS, HAN_AND_KANA, DEEPSEEK3],
        ..PLAIN
    },
    Scheme {
        names: &["spark2_5"],
        cuts: &[
            THREE_DIGITS,
            HAN_AND_KANA,
            Cut::Words(&[SIGN_AND_LETTERS, LETTERS_AFTER_NO_SIGN, r" ?[\p{P}\p{S}]+", r"[\r\n]"]),
            DIGIT,
        ],
        ..PLAIN
    },
    Scheme { names: &["falcon"], cuts: &[Cut::Around(r"[\p{P}$+<=>^~|`]+"), GPT2, Cut::Around("[0-9]{3}")], ..PLAIN },
    Scheme { names: &["bloom", "poro-chat", "gpt3-finnish"], cuts: &[BLOOM], ..PLAIN },
    Scheme { names: &["viking"], cuts: &[BLOOM, DIGIT], ..PLAIN },
    Scheme {
        names: &["seed-coder"],
        cuts: &[Cut::Words(&[CONTRACTION, LETTERS, r"\p{N}", r" ?[^\s\p{L}\p{N}]+", LINE_ENDS])],
        ..PLAIN
    },
    Scheme {
        names: &["minicpm5"],
        cuts: &[THREE_DIGITS, Cut::Words(&[CONTRACTION, LETTERS, r"\p{N}+", SYMBOLS, LINE_ENDS])],
        whole_words: true,
        ..PLAIN
    },
    Scheme { names: &["ufakzeka"], cuts: &[Cut::Words(&[LETTERS, r"\p{N}", SYMBOLS, LINE_ENDS])], ..PLAIN },
    Scheme { names: &["laguna"], cuts: &[Cut::Around(r"\n+"), QWEN2], ..PLAIN },
    Scheme {
        names: &["exaone-moe"],
        cuts: &[Cut::Words(&[
            CONTRACTION,
            r"[^\r\n\p{L}\p{N}]?\p{L}\p{M}*(?: ?\p{L}\p{M}*)*",
            r"\p{N}",
            r" ?[^\s\p{L}\p{N}]+[\r\n/]?",
            LINE_ENDS,
        ])],
        ..PLAIN
    },
    Scheme {
        names: &["k2-horizon"],
        cuts: &[Cut::Words(&[
            CONTRACTION,
            r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}\u200C\u200D]+",
            r"\p{N}{1,3}",
            SYMBOLS,
            LINE_ENDS,
        ])],
        ..PLAIN
    },
    Scheme {
        names: &["default"],
        cuts: &[Cut::Around(r"[\p{P}$+<=>^~|]+"), GPT2, Cut::Around(r"\p{N}+"), Cut::Around("[0-9]{3}")],
        ..PLAIN
    },
];

impl Scheme {
    pub fn named(name: &str) -> Result<&'static Self> {
        SCHEMES.iter().find(|scheme| scheme.names.contains(&name)).ok_or_else(|| Error::UnsupportedSplitter {
            name: printable(name),
            supported: SCHEMES.iter().map(|scheme| scheme.names[0]).collect::<Vec<_>>().join(", "),
        })
    }
}
