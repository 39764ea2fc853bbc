//! Text to tokens and back.
//!
//! Text is cut at control tokens, then at user-defined tokens, and what lies between is encoded by the file's model.

mod bpe;
mod charsmap;
mod doubles;
mod images;
mod literals;
mod markers;
mod merge;
mod model;
mod pair;
mod schemes;
mod sentencepiece;
mod splitter;
mod unigram;
mod utf8;
mod vocabulary;
mod wordpiece;

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use unicode_normalization::{UnicodeNormalization, is_nfc};

use crate::error::printable;
use crate::gguf::Metadata;
use crate::{Error, Result};
pub use images::{ImagePart, ImageSpelling};
pub(crate) use literals::Literals;
use markers::Markers;
use merge::Merger;
use model::Model;
pub use pair::Pair;
pub use utf8::Utf8Stream;
use vocabulary::{Kind, Packed, Vocabulary};

/// A token's place in the vocabulary, and its row in the embedding.
pub type TokenId = u32;

/// A model's tokenizer: byte-level BPE, SentencePiece's BPE, Gemma 4's mixture of the two, WordPiece or Unigram.
///
/// A clone is cheap: it shares the vocabulary.
///
/// ```no_run
/// # use onecopy_loader::{Tokenizer, gguf::Gguf};
/// let tokenizer = Tokenizer::new(Gguf::read_header("model.gguf")?.metadata())?;
/// for token in tokenizer.encode_plain("Hello, world") {
///     println!("{token} {}", tokenizer.piece(token).escape_ascii());
/// }
/// # Ok::<(), onecopy_loader::Error>(())
/// ```
#[derive(Clone)]
pub struct Tokenizer(Arc<Tables>, Option<Arc<dyn ImageSpelling>>);

struct Tables {
    vocabulary: Vocabulary,
    pieces: Packed,
    model: Model,
    markers: Markers,
    controls: Literals,
    /// The user-defined tokens, tags included.
    user_defined: Literals,
    tags: Literals,
    /// Whether text is put in Unicode's composed form (NFC) first.
    composes: bool,
    /// Takes the place of a character that would otherwise get no token.
    stand_in: Option<char>,
    rerank: Option<pair::Template>,
    warnings: Vec<String>,
}

/// What `tokenizer.ggml.model` names.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Algorithm {
    Bpe,
    SentencePiece,
    WordPiece,
    Unigram,
}

impl Algorithm {
    fn of(metadata: &Metadata) -> Result<Self> {
        Ok(match metadata.require("tokenizer.ggml.model")? {
            "gpt2" => Self::Bpe,
            "llama" | "gemma4" => Self::SentencePiece,
            "bert" => Self::WordPiece,
            "t5" => Self::Unigram,
            other => return Err(Error::UnsupportedTokenizer(printable(other))),
        })
    }
}

const USER_DEFINED: &[Kind] = &[Kind::UserDefined, Kind::Tag];

impl Tokenizer {
    /// Builds the tokenizer that a file's `tokenizer.ggml.*` keys describe.
    pub fn new(metadata: &Metadata) -> Result<Self> {
        let algorithm = Algorithm::of(metadata)?;
        let mut warnings = Vec::new();
        let mut vocabulary = Vocabulary::new(metadata, &mut warnings)?;
        let mut markers = Markers::resolve(metadata, &mut vocabulary, algorithm, &mut warnings)?;
        // This is checked before the merges are read, which take most of the time.
        [&[Kind::Control], USER_DEFINED].into_iter().try_for_each(|kinds| Literals::check_size(&vocabulary, kinds))?;
        let model = Model::new(algorithm, metadata, &mut vocabulary, &mut warnings)?;
        let (usually_adds_bos, usually_composes) = match &model {
            Model::Bpe(bpe) => (bpe.usually_adds_bos(), bpe.usually_composes()),
            Model::SentencePiece(_) | Model::WordPiece(_) => (true, false),
            Model::Unigram(_) => (markers.bos.is_some(), false),
        };
        let composes = metadata.get("onecopy.tokenizer.nfc")?.or(metadata.get("tokenizer.ggml.normalizer.nfc")?);
        // BERT always has both markers, whatever Ollama's files say.
        let is_bert = algorithm == Algorithm::WordPiece;
        // Gemma 4 needs BOS, and many of its files say otherwise because its template writes one.
        markers.add_bos = metadata.get("tokenizer.ggml.add_bos_token")?.unwrap_or(usually_adds_bos)
            || sentencepiece::is_gemma4(metadata)?
            || is_bert;
        markers.add_eos =
            metadata.get("tokenizer.ggml.add_eos_token")?.unwrap_or(algorithm == Algorithm::Unigram) || is_bert;
        if markers.add_bos && markers.bos.is_none() {
            warnings.push("the file asks for a BOS token but names none, so prompts start without one".to_owned());
        }
        Ok(Self(
            Arc::new(Tables {
                pieces: model.pieces(&vocabulary),
                controls: Literals::new(&vocabulary, &[Kind::Control])?,
                user_defined: Literals::new(&vocabulary, USER_DEFINED)?,
                tags: Literals::new(&vocabulary, &[Kind::Tag])?,
                composes: composes.unwrap_or(usually_composes),
                stand_in: model.stand_in(&vocabulary, &mut warnings),
                rerank: pair::Template::new(metadata)?,
                vocabulary,
                model,
                markers,
                warnings,
            }),
            None,
        ))
    }

    /// Succeeds if the file's kind of tokenizer and its splitter are known. The vocabulary is not looked at.
    pub fn supports(metadata: &Metadata) -> Result<()> {
        if Algorithm::of(metadata)? != Algorithm::Bpe {
            return Ok(());
        }
        match metadata.get::<&str>("tokenizer.ggml.pre")? {
            Some(name) if !name.is_empty() => schemes::Scheme::named(name).map(drop),
            _ => Ok(()),
        }
    }

    /// How many tokens the vocabulary has. The embedding may have more rows than this, or fewer.
    #[allow(clippy::len_without_is_empty, reason = "an empty vocabulary is refused")]
    pub fn len(&self) -> usize {
        self.0.vocabulary.len()
    }

    /// What the file left out or got wrong without being unusable, one line each.
    pub fn warnings(&self) -> &[String] {
        &self.0.warnings
    }

    /// Tokenizes untrusted text: no BOS is added, and the spelling of a control token is ordinary text.
    pub fn encode_plain(&self, text: &str) -> Vec<TokenId> {
        let mut tokens = Vec::new();
        self.push_plain(text, &Verbatim, &mut Merger::default(), &mut tokens);
        tokens
    }

    /// Tokenizes a whole prompt: control spellings become their tokens, and BOS is added if wanted and absent.
    pub fn encode(&self, text: &str) -> Vec<TokenId> {
        let mut tokens = Vec::new();
        self.push_marked(text, &Verbatim, &mut Merger::default(), &mut tokens);
        self.with_bos(tokens)
    }

    /// Tokenizes untrusted text for an embedding model: as [`Self::encode_plain`], between the BOS and the EOS that the
    /// file asks for. BERT's are `[CLS]` and `[SEP]`.
    pub fn encode_for_embedding(&self, text: &str) -> Vec<TokenId> {
        let markers = &self.0.markers;
        let bos = markers.bos.filter(|_| markers.add_bos);
        bos.into_iter().chain(self.encode_plain(text)).chain(markers.closing()).collect()
    }

    fn push_marked(&self, text: &str, marks: &impl Marks, merger: &mut Merger, tokens: &mut Vec<TokenId>) {
        for (between, control) in self.0.controls.split(text, |rest| marks.is_control(rest)) {
            self.push_plain(between, marks, merger, tokens);
            tokens.extend(control);
        }
    }

    fn with_bos(&self, mut tokens: Vec<TokenId>) -> Vec<TokenId> {
        if let Some(bos) = self.0.markers.bos.filter(|bos| self.0.markers.add_bos && tokens.first() != Some(bos)) {
            tokens.insert(0, bos);
        }
        tokens
    }

    fn push_plain(&self, text: &str, marks: &impl Marks, merger: &mut Merger, tokens: &mut Vec<TokenId>) {
        let Tables { vocabulary, model, markers, .. } = &*self.0;
        for (between, user_defined) in self.0.user_defined.split(text, |_| true) {
            let between = marks.remove(between);
            let mut between = &*between;
            if tokens.last().is_some_and(|&previous| markers.swallows_space(vocabulary, previous)) {
                between = between.trim_start_matches([' ', '\t', '\n', '\x0b', '\x0c', '\r']);
            }
            if !between.is_empty() {
                model.encode(vocabulary, &self.writable(between), merger, tokens);
            }
            tokens.extend(user_defined);
        }
    }

    /// The text that the model is to see.
    fn writable<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let text: Cow<'_, str> = if self.0.composes && !is_nfc(text) { text.nfc().collect() } else { text.into() };
        let Some(stand_in) = self.0.stand_in.filter(|_| self.first_unwritable(&text).is_some()) else { return text };
        text.chars().map(|own| if self.0.model.can_write(&self.0.vocabulary, own) { own } else { stand_in }).collect()
    }

    /// The first character of `text` that this vocabulary cannot write. SmolLM's, for one, lacks six ASCII control
    /// characters. Encoding gives it SentencePiece's unknown token, or else replaces it with U+FFFD or `?`.
    ///
    /// WordPiece and Unigram write everything, since their unknown token is ordinary input to their models.
    pub fn first_unwritable(&self, text: &str) -> Option<char> {
        text.chars().find(|&character| !self.0.model.can_write(&self.0.vocabulary, character))
    }

    /// The bytes that a generated token prints, which may be part of a character: see [`Utf8Stream`].
    ///
    /// Empty for control and unused tokens, and for ids outside the vocabulary.
    pub fn piece(&self, id: TokenId) -> &[u8] {
        self.0.pieces.get(id).unwrap_or_default()
    }

    /// As [`Self::piece`], but a control token gives its spelling.
    pub fn spelled_piece(&self, id: TokenId) -> &[u8] {
        let vocabulary = &self.0.vocabulary;
        let is_control = (id as usize) < vocabulary.len() && vocabulary.kind(id) == Kind::Control;
        if is_control { vocabulary.spelling(id).as_bytes() } else { self.piece(id) }
    }

    /// The text of `tokens`, with control tokens spelled out. A space that encoding put before the text stays.
    pub fn decode(&self, tokens: &[TokenId]) -> Vec<u8> {
        tokens.iter().flat_map(|&id| self.spelled_piece(id)).copied().collect()
    }

    /// Whether generation stops at this token.
    pub fn is_end(&self, id: TokenId) -> bool {
        self.0.markers.ends.binary_search(&id).is_ok()
    }

    /// Every token that generation stops at, in ascending order.
    pub fn end_tokens(&self) -> &[TokenId] {
        &self.0.markers.ends
    }

    /// The token that begins a sequence, whether or not the file asks for it to be added.
    pub fn bos(&self) -> Option<TokenId> {
        self.0.markers.bos
    }

    /// The control token that is spelled `spelling`.
    pub fn control(&self, spelling: &str) -> Option<TokenId> {
        self.0.vocabulary.find(spelling).filter(|&id| self.0.vocabulary.kind(id) == Kind::Control)
    }

    /// The token, of whatever kind, that is spelled `spelling`.
    pub(crate) fn find(&self, spelling: &str) -> Option<TokenId> {
        self.0.vocabulary.find(spelling)
    }

    /// Whether encoding puts a space before each stretch of text.
    pub(crate) fn adds_space(&self) -> bool {
        matches!(&self.0.model, Model::SentencePiece(model) if model.adds_space)
    }

    /// How BOS and EOS are spelled; empty for one that the file lacks.
    pub(crate) fn bos_and_eos_spellings(&self) -> [&str; 2] {
        [self.0.markers.bos, self.0.markers.eos].map(|id| id.map_or("", |id| self.0.vocabulary.spelling(id)))
    }

    pub(crate) fn controls(&self) -> &Literals {
        &self.0.controls
    }

    pub(crate) fn tags(&self) -> &Literals {
        &self.0.tags
    }
}

/// Characters that were put in a text to say which of its spellings are tokens.
pub(crate) trait Marks {
    /// Whether a control spelling that is followed by `rest` is the token.
    fn is_control(&self, rest: &str) -> bool;
    /// The text that lies between two tokens, as it was before it was marked.
    fn remove<'a>(&self, text: &'a str) -> Cow<'a, str>;
}

/// No marks: every spelling is its token.
struct Verbatim;

impl Marks for Verbatim {
    fn is_control(&self, _: &str) -> bool {
        true
    }

    fn remove<'a>(&self, text: &'a str) -> Cow<'a, str> {
        text.into()
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("len", &self.len()).field("markers", &self.0.markers).finish_non_exhaustive()
    }
}
