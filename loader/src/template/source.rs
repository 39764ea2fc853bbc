//! Checks a template's source, and rewrites it into what minijinja reads.

use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;

use crate::{Error, Result};

const MAX_BYTES: usize = 256 << 10;
/// The parser and compiler recurse once for each operator of an expression, and once for each `elif`.
const MAX_TAG_TOKENS: usize = 512;
const MAX_ELIFS: usize = 256;

/// A global that is 1. The compiler works out constant expressions, where no budget applies, and `[0] * 99999999`
/// is one. As `[0] * __one * 99999999` it is left for the render.
pub const ONE: &str = "__one";

pub fn prepare(source: &str, syntax: &SyntaxConfig) -> Result<String> {
    let refuse = |what: &str, limit: usize| Err(Error::Template(format!("it has more than {limit} {what}")));
    if source.len() > MAX_BYTES {
        return refuse("bytes", MAX_BYTES);
    }
    // Jinja2 reads every kind of line end as `\n`.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let (mut prepared, mut copied) = (String::new(), 0);
    let (mut previous, mut tag_tokens, mut elifs) = (Token::BlockEnd, 0, 0);
    for token in tokenize(&source, false, syntax.clone()) {
        let (token, span) = token.map_err(super::explain)?;
        tag_tokens = if matches!(token, Token::BlockStart | Token::VariableStart) { 0 } else { tag_tokens + 1 };
        elifs += usize::from(matches!(token, Token::Ident("elif")));
        let replacement = match (&previous, &token) {
            _ if tag_tokens > MAX_TAG_TOKENS => {
                return refuse("names, values and operators in one tag", MAX_TAG_TOKENS);
            }
            _ if elifs > MAX_ELIFS => return refuse("elif tags", MAX_ELIFS),
            // It marks the assistant's text for training, and renders as its body in a scope of its own.
            (Token::BlockStart, Token::Ident("generation")) => Some("with".to_owned()),
            (Token::BlockStart, Token::Ident("endgeneration")) => Some("endwith".to_owned()),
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
    Ok(prepared + &source[copied..])
}
