//! Walks a header's bytes within its limits, allocating nothing.

use gguf_rs_lib::format::GGUFValueType as Kind;

use crate::{Error, Result};

/// The largest header. A vocabulary of 262,144 tokens and twice as many merges takes about an eighth of this.
pub const MAX_BYTES: usize = 128 << 20;
pub const MAX_ITEMS: usize = 2 << 20;
const MAX_NESTING: usize = 64;

pub fn too_many(what: &str, limit: usize) -> Error {
    Error::Malformed(format!("it has more than {limit} {what}"))
}

/// How many more of something a header may have.
pub struct Allowance {
    what: &'static str,
    limit: usize,
    left: usize,
}

impl Allowance {
    pub fn new(what: &'static str, limit: usize) -> Self {
        Self { what, limit, left: limit }
    }

    pub fn spend(&mut self, count: u64) -> Result<usize> {
        let count = usize::try_from(count).unwrap_or(usize::MAX);
        self.left = self.left.checked_sub(count).ok_or_else(|| too_many(self.what, self.limit))?;
        Ok(count)
    }
}

pub struct Reader<'a> {
    rest: &'a [u8],
    bytes: Allowance,
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes, bytes: Allowance::new("bytes", MAX_BYTES) }
    }

    pub fn position(&self) -> usize {
        MAX_BYTES - self.bytes.left
    }

    pub fn bytes(&mut self, count: u64) -> Result<&'a [u8]> {
        self.rest.split_off(..self.bytes.spend(count)?).ok_or(Error::TruncatedHeader)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    fn array<const BYTES: usize>(&mut self) -> Result<[u8; BYTES]> {
        self.bytes(BYTES as u64)?.first_chunk().copied().ok_or(Error::TruncatedHeader)
    }

    pub fn kind(&mut self) -> Result<Kind> {
        Kind::from_u32(self.u32()?).map_err(super::value::malformed)
    }

    /// Whether the array that comes next holds arrays.
    pub fn is_at_nested_array(&self) -> bool {
        self.rest.starts_with(&(Kind::Array as u32).to_le_bytes())
    }

    /// A string's bytes, which need not be UTF-8.
    pub fn string(&mut self) -> Result<&'a [u8]> {
        self.u64().and_then(|len| self.bytes(len))
    }

    /// A name, which is `what` in an error.
    pub fn text(&mut self, what: &str, max_bytes: u64) -> Result<&'a str> {
        let len = self.u64()?;
        if len > max_bytes {
            return Err(Error::Malformed(format!("{what} has {len} bytes, and the limit is {max_bytes}")));
        }
        str::from_utf8(self.bytes(len)?).map_err(|_| Error::Malformed(format!("{what} is not UTF-8")))
    }

    /// Checks a value, and returns its bytes. The items of its arrays are charged to `items`.
    pub fn value(&mut self, kind: Kind, items: &mut Allowance) -> Result<&'a [u8]> {
        let all = self.rest;
        self.pass(kind, 1, 0, items)?;
        Ok(&all[..all.len() - self.rest.len()])
    }

    /// Skips `count` values, which are inside `depth` arrays.
    fn pass(&mut self, kind: Kind, count: u64, depth: usize, items: &mut Allowance) -> Result<()> {
        match width(kind) {
            Some(width) => {
                let bytes = self.bytes(count * width)?;
                if kind == Kind::Bool && bytes.iter().any(|&byte| byte > 1) {
                    return Err(Error::Malformed("a truth value is neither 0 nor 1".to_owned()));
                }
                Ok(())
            }
            None if kind == Kind::String => (0..count).try_for_each(|_| self.string().map(drop)),
            None => (0..count).try_for_each(|_| {
                if depth == MAX_NESTING {
                    return Err(too_many("levels of nesting", MAX_NESTING));
                }
                let (kind, count) = (self.kind()?, self.u64()?);
                Allowance::new("items in one array", MAX_ITEMS).spend(count)?;
                items.spend(count)?;
                self.pass(kind, count, depth + 1, items)
            }),
        }
    }
}

/// The bytes of a number or a truth value.
pub fn width(kind: Kind) -> Option<u64> {
    match kind {
        Kind::U8 | Kind::I8 | Kind::Bool => Some(1),
        Kind::U16 | Kind::I16 => Some(2),
        Kind::U32 | Kind::I32 | Kind::F32 => Some(4),
        Kind::U64 | Kind::I64 | Kind::F64 => Some(8),
        Kind::String | Kind::Array => None,
    }
}
