//! Metadata values. gguf-rs-lib reads and writes them, but its types stay out of our signatures.

use gguf_rs_lib::GGUFError;
use gguf_rs_lib::format::{GGUFValueType as Kind, MetadataArray, MetadataValue as Raw};

use crate::error::printable;
use crate::{Error, Result};

macro_rules! values {
    ($($name:ident($rust:ty)),*) => {
        /// One metadata value, with the type that the file gives it.
        #[derive(Debug, Clone, PartialEq)]
        #[non_exhaustive]
        #[allow(missing_docs, reason = "these are the specification's types")]
        pub enum Value {
            $($name($rust),)*
            Array(Box<Array>),
        }

        impl Value {
            pub(super) fn kind(&self) -> Kind {
                match self {
                    $(Self::$name(_) => Kind::$name,)*
                    Self::Array(_) => Kind::Array,
                }
            }

            fn from_raw(raw: Raw) -> Self {
                match raw {
                    $(Raw::$name(value) => Self::$name(value),)*
                    Raw::Array(array) => Self::array(array.element_type, array.values.into_iter().map(Self::from_raw)),
                }
            }

            pub(super) fn to_raw(&self) -> Raw {
                match self {
                    $(Self::$name(value) => Raw::$name(value.to_owned()),)*
                    Self::Array(array) => Raw::Array(Box::new(MetadataArray {
                        element_type: array.kind,
                        length: array.values.len() as u64,
                        values: array.values.iter().map(Self::to_raw).collect(),
                    })),
                }
            }
        }
    };
}

values! {
    U8(u8), I8(i8), U16(u16), I16(i16), U32(u32), I32(i32), U64(u64), I64(i64), F32(f32), F64(f64), Bool(bool),
    String(String)
}

/// A list of values of one type.
#[derive(Debug, Clone, PartialEq)]
pub struct Array {
    /// The items' type, which an empty array has too.
    kind: Kind,
    /// The items, in the file's order.
    pub values: Vec<Value>,
}

impl Value {
    pub(super) fn array(kind: Kind, values: impl Iterator<Item = Self>) -> Self {
        Self::Array(Box::new(Array { kind, values: values.collect() }))
    }

    pub(super) fn read(kind: Kind, mut bytes: &[u8]) -> Result<Self> {
        Raw::read_from(&mut bytes, kind).map(Self::from_raw).map_err(malformed)
    }

    /// A whole number of any width and sign.
    pub fn as_integer(&self) -> Option<i128> {
        Some(match *self {
            Self::U8(number) => number.into(),
            Self::I8(number) => number.into(),
            Self::U16(number) => number.into(),
            Self::I16(number) => number.into(),
            Self::U32(number) => number.into(),
            Self::I32(number) => number.into(),
            Self::U64(number) => number.into(),
            Self::I64(number) => number.into(),
            _ => return None,
        })
    }
}

pub(super) fn malformed(error: GGUFError) -> Error {
    Error::Malformed(printable(&error.to_string()))
}
