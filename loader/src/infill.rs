//! Prompts that have a code model fill in the middle of a text, with the marks that it was trained on.

use crate::gguf::Metadata;
use crate::{TokenId, Tokenizer};

/// The keys of the marks before the prefix, the suffix and the middle. Early files have the second set.
const KEYS: [[&str; 3]; 2] = [["fim_pre", "fim_suf", "fim_mid"], ["prefix", "suffix", "middle"]];
/// The same marks in Qwen and CodeGemma, StarCoder, SantaCoder, DeepSeek-Coder, Code Llama (twice) and GLM.
const SPELLINGS: &[[&str; 3]] = &[
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
    ["<fim-prefix>", "<fim-suffix>", "<fim-middle>"],
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
    ["▁<PRE>", "▁<SUF>", "▁<MID>"],
    ["<PRE>", "<SUF>", "<MID>"],
    ["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"],
];
/// Codestral reads the suffix first, and goes on from the prefix with no third mark.
const CODESTRAL: [&str; 2] = ["[PREFIX]", "[SUFFIX]"];
/// The marks before a repository's name and before each file's.
const REPOSITORY: &[&str] = &["<|repo_name|>", "<repo_name>", "<reponame>"];
const FILE: &[&str] = &["<|file_sep|>", "<file_sep>", "<|file_separator|>"];
/// Code Llama ends the middle with this.
const END: &[&str] = &["▁<EOT>", "<EOT>"];

/// The text around a gap.
#[derive(Debug, Clone, Default)]
pub struct Gap {
    /// What comes before it.
    pub prefix: String,
    /// What comes after it.
    pub suffix: String,
    /// Pieces of other files, each after its file's name.
    pub files: Vec<(String, String)>,
}

impl Gap {
    /// The prefix after the other files, for a model that has no mark between files.
    pub fn prefix_with_files(&self) -> String {
        self.files.iter().flat_map(|(_, text)| [text, "\n\n"]).chain([&*self.prefix]).collect()
    }
}

/// A vocabulary's marks for filling in the middle.
#[derive(Debug, Clone)]
pub struct Infill {
    tokenizer: Tokenizer,
    prefix: TokenId,
    suffix: TokenId,
    /// Codestral has none.
    middle: Option<TokenId>,
    repository: Option<TokenId>,
    file: Option<TokenId>,
    end: Option<TokenId>,
}

impl Infill {
    /// The marks that the file's keys name, or else those of known spellings. It is `None` if there are neither.
    pub fn new(metadata: &Metadata, tokenizer: &Tokenizer) -> Option<Self> {
        let by_key = |role: &str| {
            let id = metadata.get::<TokenId>(&format!("tokenizer.ggml.{role}_token_id")).ok().flatten();
            id.filter(|&id| (id as usize) < tokenizer.len())
        };
        let find = |spellings: &[&str]| spellings.iter().find_map(|spelling| tokenizer.find(spelling));
        let named = KEYS.iter().map(|roles| roles.map(by_key));
        let spelled = SPELLINGS.iter().map(|marks| marks.map(|mark| tokenizer.find(mark)));
        let usual = named.chain(spelled).find_map(|[prefix, suffix, middle]| Some((prefix?, suffix?, Some(middle?))));
        let [first, second] = CODESTRAL.map(|mark| tokenizer.find(mark));
        let (prefix, suffix, middle) = first.zip(second).map(|(prefix, suffix)| (prefix, suffix, None)).or(usual)?;
        let (repository, file) = (by_key("fim_rep").or(find(REPOSITORY)), by_key("fim_sep").or(find(FILE)));
        Some(Self { tokenizer: tokenizer.clone(), prefix, suffix, middle, repository, file, end: find(END) })
    }

    fn marks(&self) -> impl Iterator<Item = TokenId> {
        [Some(self.prefix), Some(self.suffix), self.middle, self.repository, self.file, self.end].into_iter().flatten()
    }

    /// The spellings of the marks that should end the middle, and are not end tokens already.
    pub fn stops(&self) -> Vec<String> {
        let marks = self.marks().filter(|&mark| !self.tokenizer.is_end(mark));
        marks.map(|mark| String::from_utf8_lossy(self.tokenizer.spelled_piece(mark)).into_owned()).collect()
    }

    /// The prompt that the middle follows. Nothing in the gap's texts becomes a mark or a control token.
    pub fn encode(&self, gap: &Gap) -> Vec<TokenId> {
        let mut prompt = self.tokenizer.encode("");
        let mut add = |mark: TokenId, text: &str, is_start: bool| {
            prompt.push(mark);
            prompt.extend(self.plain(text, is_start));
        };
        let file = self.file.filter(|_| !gap.files.is_empty());
        if let Some(file) = file {
            // Clients name neither the repository nor the file with the gap.
            self.repository.inspect(|&mark| add(mark, "project\n", false));
            gap.files.iter().for_each(|(name, text)| add(file, &format!("{name}\n{text}"), false));
            add(file, "current\n", false);
        }
        let prefix = if file.is_some() { &gap.prefix } else { &gap.prefix_with_files() };
        if let Some(middle) = self.middle {
            add(self.prefix, prefix, true);
            add(self.suffix, &gap.suffix, false);
            add(middle, "", false);
        } else {
            add(self.suffix, &gap.suffix, false);
            add(self.prefix, prefix, true);
        }
        prompt
    }

    /// SentencePiece puts a space before a text, which belongs only where that `is_start` of the file.
    fn plain(&self, text: &str, is_start: bool) -> Vec<TokenId> {
        // Some files type the marks as ordinary text, so the text is cut within each one's spelling.
        let spellings = self.marks().filter_map(|mark| str::from_utf8(self.tokenizer.piece(mark).trim_ascii()).ok());
        let found = spellings.filter(|spelling| !spelling.is_empty()).flat_map(|spelling| text.match_indices(spelling));
        let mut cuts = Vec::from_iter(found.map(|(at, _)| text.ceil_char_boundary(at + 1)).chain([0, text.len()]));
        cuts.sort_unstable();
        let encode = |ends: &[usize]| match &text[ends[0]..ends[1]] {
            part if is_start && ends[0] == 0 => self.tokenizer.encode_plain(part),
            part => self.without_space(part),
        };
        cuts.windows(2).flat_map(encode).collect()
    }

    fn without_space(&self, text: &str) -> Vec<TokenId> {
        // The space goes to a character that merges with nothing, and both are dropped.
        const LEAD: &str = "\u{1}";
        let tokenizer = &self.tokenizer;
        let led = tokenizer.adds_space().then(|| tokenizer.encode_plain(&[LEAD, text].concat()));
        let own = led.and_then(|led| Some(led.strip_prefix(&tokenizer.encode_plain(LEAD)[..])?.to_vec()));
        own.unwrap_or_else(|| tokenizer.encode_plain(text))
    }
}
