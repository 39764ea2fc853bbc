//! `tokenizer.model`: the few fields of SentencePiece's `ModelProto` that matter.

use anyhow::{Context, Result};
use onecopy_loader::gguf::Metadata;

use super::files::unsupported;
use super::vocabulary::{Kind, Token, Vocabulary};

const DAMAGED: &str = "tokenizer.model is not a SentencePiece model";
const BPE: u64 = 2;

pub fn describe(model: &[u8], vocabulary: &mut Vocabulary, metadata: &mut Metadata) -> Result<()> {
    // The defaults are the schema's.
    let (mut is_bpe, mut normalizes, mut adds_space, mut trims_spaces) = (false, false, true, true);
    let (mut id, mut byte_tokens) = (0, 0);
    each_field(model, |number, field| match (number, field) {
        // pieces
        (1, Field::Bytes(piece)) => {
            let token = token(piece)?;
            byte_tokens += usize::from(token.kind == Kind::Byte);
            id += 1;
            vocabulary.insert(id - 1, token)
        }
        // trainer_spec
        (2, Field::Bytes(spec)) => each_field(spec, |number, field| {
            if let (3, Field::Number(model_type)) = (number, field) {
                is_bpe = model_type == BPE;
            }
            Ok(())
        }),
        // normalizer_spec
        (3, Field::Bytes(spec)) => each_field(spec, |number, field| {
            match (number, field) {
                (2, Field::Bytes(character_map)) => normalizes = !character_map.is_empty(),
                (3, Field::Number(flag)) => adds_space = flag != 0,
                (4, Field::Number(flag)) => trims_spaces = flag != 0,
                _ => {}
            }
            Ok(())
        }),
        _ => Ok(()),
    })?;

    for (is_refused, what) in [
        (!is_bpe, "is not of the BPE type"),
        (byte_tokens != 256, "has no byte fallback"),
        (normalizes, "normalizes text"),
        (trims_spaces, "removes extra spaces"),
    ] {
        if is_refused {
            return Err(unsupported(format_args!("a SentencePiece tokenizer that {what}")));
        }
    }
    metadata
        .set("tokenizer.ggml.model", "llama")
        .set("tokenizer.ggml.pre", "default")
        .set("tokenizer.ggml.add_space_prefix", adds_space);
    Ok(())
}

fn token(piece: &[u8]) -> Result<Token> {
    let mut token = Token { text: String::new(), kind: Kind::Normal, score: 0.0 };
    each_field(piece, |number, field| {
        match (number, field) {
            (1, Field::Bytes(text)) => token.text = str::from_utf8(text).context(DAMAGED)?.to_owned(),
            (2, Field::Float(score)) => token.score = score,
            (3, Field::Number(kind)) => token.kind = Kind::from_number(kind).context(DAMAGED)?,
            _ => {}
        }
        Ok(())
    })?;
    Ok(token)
}

/// A value in the Protocol Buffers wire format.
enum Field<'a> {
    Number(u64),
    Float(f32),
    Bytes(&'a [u8]),
}

fn each_field(mut message: &[u8], mut visit: impl FnMut(u64, Field) -> Result<()>) -> Result<()> {
    while !message.is_empty() {
        let (number, field) = next_field(&mut message).context(DAMAGED)?;
        visit(number, field)?;
    }
    Ok(())
}

fn next_field<'a>(rest: &mut &'a [u8]) -> Option<(u64, Field<'a>)> {
    let tag = varint(rest)?;
    let field = match tag & 7 {
        0 => Field::Number(varint(rest)?),
        1 => Field::Number(u64::from_le_bytes(rest.split_off(..8)?.try_into().ok()?)),
        2 => {
            let length = varint(rest)?.try_into().ok()?;
            Field::Bytes(rest.split_off(..length)?)
        }
        5 => Field::Float(f32::from_le_bytes(rest.split_off(..4)?.try_into().ok()?)),
        _ => return None,
    };
    Some((tag >> 3, field))
}

fn varint(rest: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *rest.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}
