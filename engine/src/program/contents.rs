use std::collections::BTreeMap;

use onecopy_loader::gguf::{FromValue, Gguf, Header, IntoValue, Metadata, Tensor, Value};

use crate::{Error, Result};

/// What a header says of its model. Unlike the header, it can be respelled.
pub struct Contents<'a> {
    /// The file's `general.architecture`, with which each key begins.
    pub family: &'a str,
    /// The tensors, by the names that the family asks for. Each tensor keeps the file's name for it, which messages
    /// give.
    pub tensors: BTreeMap<String, &'a Tensor>,
    /// For a stack of experts that has a tensor for each, those after the one in `tensors`.
    pub further_experts: BTreeMap<String, Vec<&'a Tensor>>,
    /// What is to be added to the gains of its norms.
    pub gain_offset: f32,
    /// Whether it is read through another file, to which it is [attached](Gguf::attach).
    pub is_attached: bool,
    pub keys: Metadata,
}

impl<'a> Contents<'a> {
    pub fn new(header: &'a Header) -> Result<Self> {
        let family = header.metadata().require("general.architecture")?;
        let mut keys = Metadata::default();
        for (key, value) in header.metadata().settings().filter(|(key, _)| key.starts_with(family)) {
            keys.insert(key, value.clone());
        }
        let tensors = header.tensors().iter().map(|tensor| (tensor.name.clone(), tensor)).collect();
        Ok(Self { family, tensors, further_experts: BTreeMap::new(), gain_offset: 0.0, is_attached: false, keys })
    }

    /// One of its tensors, as it is to be read.
    pub fn located(&self, tensor: &Tensor) -> Tensor {
        let mut located = tensor.clone();
        located.shard += if self.is_attached { Gguf::ATTACHED } else { 0 };
        located
    }

    /// The family's key `name`. Where one value is wanted, the file may repeat it for each layer.
    pub fn key<'k, T: FromValue<'k>>(&'k self, name: &str) -> Result<Option<T>> {
        let key = self.key_name(name);
        self.keys.get(&key).or_else(|wrong_type| {
            let array = self.keys.settings().find_map(|(own, value)| match value {
                Value::Array(array) if own == key => Some(&array.values),
                _ => None,
            });
            match array.and_then(|values| Some((values, T::from_value(values.first()?)?))) {
                Some((values, first)) if values.iter().all(|value| *value == values[0]) => Ok(Some(first)),
                Some(_) => Err(self.variant(format_args!("a value of {key} that differs between layers"))),
                None => Err(wrong_type.into()),
            }
        })
    }

    pub fn set(&mut self, name: &str, value: impl IntoValue) {
        self.keys.set(self.key_name(name), value);
    }

    pub fn key_name(&self, name: &str) -> String {
        format!("{}.{name}", self.family)
    }

    /// The refusal of a model that has `what`.
    pub fn variant(&self, what: impl std::fmt::Display) -> Error {
        Error::Unsupported(format!("variant of {}: it has {what}", self.family))
    }
}
