//! A query and a document as one sequence, which is what a reranker reads.

use std::ops::Range;

use super::{TokenId, Tokenizer};
use crate::gguf::Metadata;
use crate::{Error, Result};

const KEY: &str = "tokenizer.chat_template.rerank";
const QUERY: &str = "{query}";
const DOCUMENT: &str = "{document}";

/// What [`Tokenizer::encode_pair`] makes of a query and a document.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pair {
    /// The whole sequence, with its markers or its template.
    pub tokens: Vec<TokenId>,
    /// Where the document's tokens are, with any that it shares with a template. BERT's second token type starts here.
    pub document: Range<usize>,
}

/// A reranker's prompt, cut at the places of the query and the document.
pub struct Template {
    texts: [String; 3],
    query_is_first: bool,
}

#[derive(Clone, Copy)]
enum Part<'a> {
    Template(&'a str),
    Input(&'a str),
}

impl Template {
    pub fn new(metadata: &Metadata) -> Result<Option<Self>> {
        let Some(source) = metadata.get::<&str>(KEY)? else { return Ok(None) };
        let cut = |first, second, query_is_first| {
            let (before, rest) = source.split_once(first)?;
            let (between, after) = rest.split_once(second)?;
            Some(Self { texts: [before, between, after].map(str::to_owned), query_is_first })
        };
        let has_each_once = [QUERY, DOCUMENT].iter().all(|place| source.matches(place).count() == 1);
        let template = cut(QUERY, DOCUMENT, true).or_else(|| cut(DOCUMENT, QUERY, false)).filter(|_| has_each_once);
        let why = || Error::Vocabulary(format!("{KEY} must have {QUERY} once and {DOCUMENT} once"));
        template.map(Some).ok_or_else(why)
    }
}

impl Tokenizer {
    /// Tokenizes an untrusted query and document for a reranker: in the file's `rerank` template if it has one, and
    /// otherwise between its markers, as in `[CLS] query [SEP] document [SEP]`.
    pub fn encode_pair(&self, query: &str, document: &str) -> Pair {
        if let Some(template) = &self.0.rerank {
            return self.fill(template, query, document);
        }
        let mut tokens = self.encode_for_embedding(query);
        tokens.extend(self.0.markers.separator);
        let start = tokens.len();
        tokens.extend(self.encode_plain(document));
        let document = start..tokens.len();
        tokens.extend(self.0.markers.closing());
        Pair { tokens, document }
    }

    fn fill(&self, template: &Template, query: &str, document: &str) -> Pair {
        let [before, between, after] = template.texts.each_ref().map(|text| Part::Template(text));
        let (first, second, at) = if template.query_is_first { (query, document, 3) } else { (document, query, 1) };
        let parts = [before, Part::Input(first), between, Part::Input(second), after];
        let tokens = self.encode_parts(&parts);
        // A token may span the document's edge. So the document's are those that the text around it lacks alone.
        let (head, tail) = (self.encode_parts(&parts[..at]), self.encode_parts(&parts[at + 1..]));
        let start = tokens.iter().zip(&head).take_while(|(ours, theirs)| ours == theirs).count();
        let closing = tokens[start..].iter().rev().zip(tail.iter().rev()).take_while(|(ours, theirs)| ours == theirs);
        Pair { document: start..tokens.len() - closing.count(), tokens }
    }

    fn encode_parts(&self, parts: &[Part]) -> Vec<TokenId> {
        let (mut tokens, mut text) = (Vec::new(), String::new());
        for part in parts {
            match part {
                Part::Input(input) => text.push_str(input),
                Part::Template(own) => {
                    for (between, control) in self.0.controls.split(own, |_| true) {
                        text.push_str(between);
                        if let Some(control) = control {
                            tokens.extend(self.encode_plain(&std::mem::take(&mut text)));
                            tokens.push(control);
                        }
                    }
                }
            }
        }
        tokens.extend(self.encode_plain(&text));
        tokens
    }
}
