//! Cuts text into the words that BPE merges within. A new splitter is a row of [`SCHEMES`].

use regex_automata::meta::Regex;
use regex_automata::{Anchored, Input, PatternID};

use crate::error::printable;
use crate::{Error, Result};

/// What a value of `tokenizer.ggml.pre` stands for.
pub struct Scheme {
    /// Its own name, then the names of others that behave alike.
    names: &'static [&'static str],
    /// The cuts in order. Each one cuts the results of the one before.
    cuts: &'static [Cut],
    /// Whether a word that is a token becomes that token, whatever the merges would make of it.
    pub whole_words: bool,
    /// Whether BOS is added, for a file that does not say.
    pub adds_bos: bool,
    /// Whether text is put in Unicode's composed form (NFC) first, which no standard key of GGUF records.
    pub composes: bool,
}

enum Cut {
    /// Each match is a piece, and so is the text between matches.
    Around(&'static str),
    /// A published pattern's alternatives, less the `\s+(?!\S)|\s+` that they all end with: see [`word_len`].
    Words(&'static [&'static str]),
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
        ],
        cuts: &[GPT2],
        ..PLAIN
    },
    Scheme {
        names: &["smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"],
        cuts: &[Cut::Around(r"\p{N}"), GPT2],
        ..PLAIN
    },
    Scheme { names: &["qwen2", "deepseek-r1-qwen", "f2llmv2"], cuts: &[QWEN2], composes: true, ..PLAIN },
    Scheme { names: &["stablelm2", "hunyuan", "megrez", "kormo", "solar-open"], cuts: &[QWEN2], ..PLAIN },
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
    Scheme { names: &["dbrx", "smaug-bpe"], cuts: &[LLAMA3], ..PLAIN },
    Scheme {
        names: &["tekken"],
        cuts: &[Cut::Words(&[cased_word!(""), r"\p{N}", SYMBOLS_AND_SLASHES, LINE_ENDS])],
        whole_words: true,
        adds_bos: true,
        ..PLAIN
    },
    Scheme {
        names: &["gpt-4o", "llama4", "kanana2", "minimax-m2"],
        cuts: &[Cut::Words(&[
            cased_word!("(?:'(?:[sSdDmMtT]|[lL][lL]|[vV][eE]|[rR][eE]))?"),
            r"\p{N}{1,3}",
            SYMBOLS_AND_SLASHES,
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

/// A scheme, compiled to finite automata: nothing backtracks, so no input is slow or fails.
pub struct Splitter(Vec<(&'static Cut, Regex)>);

impl Splitter {
    pub fn new(scheme: &'static Scheme) -> Self {
        let compile = |cut: &Cut| match cut {
            Cut::Around(pattern) => Regex::new(pattern).expect("the table's patterns are valid"),
            Cut::Words(words) => Regex::new_many(&[&words.join("|"), r"\s+"]).expect("the table's patterns are valid"),
        };
        Self(scheme.cuts.iter().map(|cut| (cut, compile(cut))).collect())
    }

    /// Calls `word` with each piece of `text`, in order.
    pub fn split(&self, text: &str, word: &mut impl FnMut(&str)) {
        split(&self.0, text, word);
    }
}

fn split(cuts: &[(&Cut, Regex)], mut text: &str, word: &mut impl FnMut(&str)) {
    while !text.is_empty() {
        let [(cut, regex), later @ ..] = cuts else { return word(text) };
        let (gap, end) = match cut {
            Cut::Around(_) => regex.find(text).map_or((0, text.len()), |found| (found.start(), found.end())),
            Cut::Words(_) => (0, word_len(regex, text)),
        };
        split(later, &text[..gap], word);
        split(later, &text[gap..end], word);
        text = &text[end..];
    }
}

/// The length of the word that `text` starts with.
///
/// A run of white space leaves its last character to the word after it. That is all that the published patterns
/// use look-ahead for, and doing it here lets them run without backtracking.
fn word_len(regex: &Regex, text: &str) -> usize {
    let Some(found) = regex.search_half(&Input::new(text).anchored(Anchored::Yes)) else {
        return text.ceil_char_boundary(1);
    };
    let end = found.offset();
    let last = text.floor_char_boundary(end - 1);
    if found.pattern() != PatternID::ZERO && end < text.len() && last > 0 { last } else { end }
}
