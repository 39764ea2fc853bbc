//! A vocabulary's array, kept as the file has it. As [`Value`]s it would take four times the memory.

use std::fmt;
use std::sync::OnceLock;

use gguf_rs_lib::format::GGUFValueType as Kind;

use super::Value;
use super::reader::{Reader, width};

pub struct Packed {
    /// The items' type, their number, and the items. [`Reader::value`] has checked them.
    bytes: Box<[u8]>,
    unpacked: OnceLock<Value>,
}

/// One of an array's items. A string's bytes come without their length.
#[derive(Debug, Clone, Copy)]
pub struct Item<'a> {
    kind: Kind,
    bytes: &'a [u8],
}

impl Packed {
    /// Keeps an array's bytes, or gives `None` for an array of arrays.
    pub(super) fn new(bytes: &[u8]) -> Option<Self> {
        (!Reader::new(bytes).is_at_nested_array()).then(|| Self { bytes: bytes.into(), unpacked: OnceLock::new() })
    }

    /// Converts every item, or gives `None` if any item does not convert.
    pub(super) fn map<'a, T>(&'a self, convert: impl Fn(Item<'a>) -> Option<T>) -> Option<Vec<T>> {
        let mut reader = Reader::new(&self.bytes);
        let (kind, count) = (reader.kind().ok()?, reader.u64().ok()?);
        let mut items = Vec::with_capacity(count as usize);
        for _ in 0..count {
            let len = width(kind).or_else(|| reader.u64().ok())?;
            items.push(convert(Item { kind, bytes: reader.bytes(len).ok()? })?);
        }
        Some(items)
    }

    pub(super) fn value(&self) -> &Value {
        self.unpacked.get_or_init(|| Value::read(Kind::Array, &self.bytes).expect("it was checked"))
    }
}

impl fmt::Debug for Packed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "an array of {} bytes", self.bytes.len())
    }
}

impl<'a> Item<'a> {
    pub(super) fn text(self) -> Option<&'a str> {
        (self.kind == Kind::String).then(|| str::from_utf8(self.bytes).ok())?
    }

    /// A number or a truth value.
    pub(super) fn scalar(self) -> Option<Value> {
        width(self.kind).and_then(|_| Value::read(self.kind, self.bytes).ok())
    }
}
