//! Checks a template's source, and rewrites it into what minijinja reads.

use std::collections::HashSet;

use minijinja::ErrorKind;
use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;

use crate::template::budget::MAX_SOURCE_BYTES;
use crate::{Error, Result};

/// The parser and compiler recurse once for each operator of an expression, and once for each `elif`.
const MAX_EXPRESSION_TOKENS: usize = 512;
const MAX_ELIFS: usize = 256;

/// A global that is 1. The compiler works out constant expressions, where no budget applies, and `[0] * 99999999`
/// is one. As `[0] * __one * 99999999` it is left for the render.
pub const ONE: &str = "__one";

/// A function that takes the place of a `break` or `continue` out of a block other than `if`. minijinja would leave the
/// block open, and then lose the rest of the prompt or panic.
pub const REFUSE_JUMP: &str = "__refuse_jump";

pub fn refuse_jump() -> Result<(), minijinja::Error> {
    let why = "break and continue cannot leave a with, set, filter or generation block";
    Err(minijinja::Error::new(ErrorKind::InvalidOperation, why))
}

/// The open loops, and the open blocks that a jump cannot leave, by their first word.
#[derive(Default)]
struct Blocks<'a> {
    open: Vec<&'a str>,
    /// A `set` is a block unless its names are followed by `=`.
    may_assign: bool,
}

impl<'a> Blocks<'a> {
    fn follow(&mut self, previous: &Token, token: &Token<'a>) {
        let is_tracked = |word| ["for", "with", "generation", "set", "filter", "autoescape"].contains(&word);
        match (previous, token) {
            (Token::BlockStart, &Token::Ident(word)) if is_tracked(word) => {
                self.open.push(word);
                self.may_assign = word == "set";
            }
            (Token::BlockStart, &Token::Ident(word)) if word.strip_prefix("end").is_some_and(is_tracked) => {
                self.open.pop();
            }
            (_, Token::Assign) if self.may_assign => {
                self.open.pop();
                self.may_assign = false;
            }
            (_, Token::Pipe | Token::BlockEnd) => self.may_assign = false,
            _ => {}
        }
    }

    fn forbid_jumps(&self) -> bool {
        self.open.last().is_some_and(|&word| word != "for")
    }
}

/// The length of the expression so far. Of the items of a list, a dictionary or a call only the longest counts, since
/// they are read in a loop.
#[derive(Default)]
struct Expression {
    tokens: usize,
    /// For each open bracket, the length at its start, and at the end of its longest item so far.
    open: Vec<(usize, usize)>,
}

impl Expression {
    fn follow(&mut self, token: &Token) {
        self.tokens += 1;
        match token {
            Token::BlockStart | Token::VariableStart => *self = Self::default(),
            Token::ParenOpen | Token::BracketOpen | Token::BraceOpen => self.open.push((self.tokens, 0)),
            Token::ParenClose | Token::BracketClose | Token::BraceClose => {
                self.tokens = self.tokens.max(self.open.pop().map_or(0, |(_, longest)| longest));
            }
            Token::Comma => {
                if let Some((start, longest)) = self.open.last_mut() {
                    *longest = (*longest).max(std::mem::replace(&mut self.tokens, *start));
                }
            }
            _ => {}
        }
    }
}

/// Returns the rewritten source, and the words that the source has as strings or as the names of fields.
pub fn prepare(source: &str, syntax: &SyntaxConfig) -> Result<(String, HashSet<String>)> {
    let refuse = |what: &str, limit: usize| Err(Error::Template(format!("it has more than {limit} {what}")));
    if source.len() > MAX_SOURCE_BYTES {
        return refuse("bytes", MAX_SOURCE_BYTES);
    }
    // Jinja2 reads every kind of line end as `\n`.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let (mut prepared, mut copied) = (String::new(), 0);
    let (mut previous, mut expression, mut elifs) = (Token::BlockEnd, Expression::default(), 0);
    let (mut blocks, mut words) = (Blocks::default(), HashSet::new());
    for token in tokenize(&source, false, syntax.clone()) {
        let (token, span) = token.map_err(super::explain)?;
        expression.follow(&token);
        elifs += usize::from(matches!(token, Token::Ident("elif")));
        blocks.follow(&previous, &token);
        if let (_, &Token::Str(word)) | (Token::Dot, &Token::Ident(word)) = (&previous, &token)
            && word.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_')
        {
            words.insert(word.to_owned());
        }
        let replacement = match (&previous, &token) {
            _ if expression.tokens > MAX_EXPRESSION_TOKENS => {
                return refuse("names, values and operators in one expression", MAX_EXPRESSION_TOKENS);
            }
            _ if elifs > MAX_ELIFS => return refuse("elif tags", MAX_ELIFS),
            // `generation` marks the assistant's text for training, and renders as its body in a scope of its own.
            (Token::BlockStart, Token::Ident("generation")) => Some("with".to_owned()),
            (Token::BlockStart, Token::Ident("endgeneration")) => Some("endwith".to_owned()),
            (Token::BlockStart, Token::Ident("break" | "continue")) if blocks.forbid_jumps() => {
                Some(format!("set _ = {REFUSE_JUMP}()"))
            }
            (Token::ParenOpen | Token::Comma, Token::Mul) => None,
            (_, Token::Mul) => Some(format!("* {ONE} *")),
            _ => None,
        };
        if let Some(replacement) = replacement {
            prepared.extend([&source[copied..span.start_offset as usize], &replacement]);
            copied = span.end_offset as usize;
        }
        previous = token;
    }
    Ok((prepared + &source[copied..], words))
}
