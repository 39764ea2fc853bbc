use crate::{Error, Result};

/// One metadata value, as gguf-rs-lib parses it.
pub type Value = gguf_rs_lib::format::MetadataValue;

/// A file's keys and values.
#[derive(Debug, Clone, Default)]
pub struct Metadata(pub(super) gguf_rs_lib::format::Metadata);

impl Metadata {
    /// The value of `key`, or `None` if it is absent. A value of another type is an error.
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let wrong_type = || Error::KeyType { key: key.to_owned(), expected: T::EXPECTED };
        self.0.get(key).map(|value| T::from_value(value).ok_or_else(wrong_type)).transpose()
    }

    /// The value of a key that must be there.
    pub fn require<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| Error::MissingKey(key.to_owned()))
    }

    /// Every key and value, sorted by key.
    pub fn entries(&self) -> Vec<(&str, &Value)> {
        let mut entries: Vec<_> = self.0.iter().map(|(key, value)| (key.as_str(), value)).collect();
        entries.sort_unstable_by_key(|&(key, _)| key);
        entries
    }

    /// Sets `key`.
    pub fn insert(&mut self, key: impl Into<String>, value: Value) {
        self.0.insert(key.into(), value);
    }
}

/// A Rust type that a metadata value can be read as.
pub trait FromValue<'a>: Sized {
    /// The type in words, for error messages.
    const EXPECTED: &'static str;
    /// `None` if the value has another type or is out of range.
    fn from_value(value: &'a Value) -> Option<Self>;
}

impl<'a> FromValue<'a> for &'a str {
    const EXPECTED: &'static str = "a string";
    fn from_value(value: &'a Value) -> Option<Self> {
        value.as_str()
    }
}

impl FromValue<'_> for bool {
    const EXPECTED: &'static str = "true or false";
    fn from_value(value: &Value) -> Option<Self> {
        value.as_bool()
    }
}

/// Writers disagree on the width and sign of integers, so any that fits is accepted.
impl FromValue<'_> for u32 {
    const EXPECTED: &'static str = "a whole number from 0 to 4294967295";
    fn from_value(value: &Value) -> Option<Self> {
        value.as_u64().or_else(|| value.as_i64()?.try_into().ok())?.try_into().ok()
    }
}

impl FromValue<'_> for f32 {
    const EXPECTED: &'static str = "a number";
    fn from_value(value: &Value) -> Option<Self> {
        let whole = || value.as_i64().map(|number| number as f32).or_else(|| Some(value.as_u64()? as f32));
        value.as_f64().map(|number| number as f32).or_else(whole)
    }
}

impl<'a, T: FromValue<'a>> FromValue<'a> for Vec<T> {
    const EXPECTED: &'static str = "an array of another type";
    fn from_value(value: &'a Value) -> Option<Self> {
        let Value::Array(array) = value else { return None };
        array.iter().map(T::from_value).collect()
    }
}
