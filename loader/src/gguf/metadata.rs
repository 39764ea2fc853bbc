use std::collections::BTreeMap;
use std::sync::Arc;

use gguf_rs_lib::format::{GGUF_DEFAULT_ALIGNMENT, GGUFValueType as Kind};

use super::Value;
use super::mend::mended;
use super::packed::{Item, Packed};
use crate::{Error, Result};

/// A file's keys and values.
#[derive(Debug, Clone, Default)]
pub struct Metadata(BTreeMap<String, Entry>);

#[derive(Debug, Clone)]
enum Entry {
    Value(Value),
    Packed(Arc<Packed>),
}

/// Whether a value is one of the tokenizer's arrays, which are nearly all of a header.
pub(super) fn is_vocabulary(key: &str, kind: Kind) -> bool {
    kind == Kind::Array && key.starts_with("tokenizer.")
}

impl Metadata {
    /// Sets `key` to a value as a file has it, which has been checked.
    pub(super) fn insert_bytes(&mut self, key: &str, kind: Kind, bytes: &[u8]) -> Result<()> {
        let bytes = &*mended(kind, bytes, is_vocabulary(key, kind))?;
        let entry = match is_vocabulary(key, kind).then(|| Packed::new(bytes)).flatten() {
            Some(packed) => Entry::Packed(Arc::new(packed)),
            None => Entry::Value(Value::read(kind, bytes)?),
        };
        self.0.insert(key.to_owned(), entry);
        Ok(())
    }

    /// What the start of each tensor's data is a multiple of.
    pub(super) fn alignment(&self) -> Result<u64> {
        match self.get::<u32>("general.alignment")?.map_or(GGUF_DEFAULT_ALIGNMENT as u64, u64::from) {
            alignment @ 1.. if alignment.is_multiple_of(8) => Ok(alignment),
            other => Err(Error::Malformed(format!("general.alignment is {other}, and not a positive multiple of 8"))),
        }
    }

    /// The value of `key`, or `None` if it is absent. A value of another type is an error.
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let wrong_type = || Error::KeyType { key: key.to_owned(), expected: T::EXPECTED };
        let convert = |entry: &'a Entry| match entry {
            Entry::Value(value) => T::from_value(value),
            Entry::Packed(array) => T::from_packed(array),
        };
        self.0.get(key).map(|entry| convert(entry).ok_or_else(wrong_type)).transpose()
    }

    /// The value of a key that must be there.
    pub fn require<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| Error::MissingKey(key.to_owned()))
    }

    /// Every key and value, sorted by key. This unpacks the vocabulary, which [`Self::get`] has no need to.
    pub fn entries(&self) -> Vec<(&str, &Value)> {
        Vec::from_iter(self.0.iter().map(|(key, entry)| match entry {
            Entry::Value(value) => (key.as_str(), value),
            Entry::Packed(array) => (key.as_str(), array.value()),
        }))
    }

    /// The [`Self::entries`] other than the tokenizer's arrays.
    pub fn settings(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.0.iter().filter_map(|(key, entry)| match entry {
            Entry::Value(value) if !is_vocabulary(key, value.kind()) => Some((key.as_str(), value)),
            _ => None,
        })
    }

    /// Sets `key`.
    pub fn insert(&mut self, key: impl Into<String>, value: Value) {
        self.0.insert(key.into(), Entry::Value(value));
    }
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for &str {}
    impl Sealed for bool {}
    impl Sealed for u32 {}
    impl Sealed for f32 {}
    impl<T: Sealed> Sealed for Vec<T> {}
}

/// A Rust type that [`Metadata::get`] can read a value as. No other crate can implement it.
pub trait FromValue<'a>: Sized + sealed::Sealed {
    /// The type in words, for error messages.
    #[doc(hidden)]
    const EXPECTED: &'static str;
    /// Converts `value`, or gives `None` if it has another type or is out of range.
    fn from_value(value: &'a Value) -> Option<Self>;

    #[doc(hidden)]
    fn from_packed(_: &'a Packed) -> Option<Self> {
        None
    }

    #[doc(hidden)]
    fn from_item(_: Item<'a>) -> Option<Self> {
        None
    }
}

impl<'a> FromValue<'a> for &'a str {
    const EXPECTED: &'static str = "a string";
    fn from_value(value: &'a Value) -> Option<Self> {
        if let Value::String(text) = value { Some(text) } else { None }
    }
    fn from_item(item: Item<'a>) -> Option<Self> {
        item.text()
    }
}

impl FromValue<'_> for bool {
    const EXPECTED: &'static str = "true or false";
    fn from_value(value: &Value) -> Option<Self> {
        if let Value::Bool(truth) = value { Some(*truth) } else { None }
    }
    fn from_item(item: Item) -> Option<Self> {
        Self::from_value(&item.scalar()?)
    }
}

/// Writers disagree on the width and sign of integers, so any that fits is accepted.
impl FromValue<'_> for u32 {
    const EXPECTED: &'static str = "a whole number from 0 to 4294967295";
    fn from_value(value: &Value) -> Option<Self> {
        value.as_integer()?.try_into().ok()
    }
    fn from_item(item: Item) -> Option<Self> {
        Self::from_value(&item.scalar()?)
    }
}

impl FromValue<'_> for f32 {
    const EXPECTED: &'static str = "a number";
    fn from_value(value: &Value) -> Option<Self> {
        match *value {
            Value::F32(number) => Some(number),
            Value::F64(number) => Some(number as f32),
            _ => Some(value.as_integer()? as f32),
        }
    }
    fn from_item(item: Item) -> Option<Self> {
        Self::from_value(&item.scalar()?)
    }
}

impl<'a, T: FromValue<'a>> FromValue<'a> for Vec<T> {
    const EXPECTED: &'static str = "an array of another type";
    fn from_value(value: &'a Value) -> Option<Self> {
        let Value::Array(array) = value else { return None };
        array.values.iter().map(T::from_value).collect()
    }
    fn from_packed(array: &'a Packed) -> Option<Self> {
        array.map(T::from_item)
    }
}
