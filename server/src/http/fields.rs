//! The fields of a request's JSON.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::failure::{Failure, Outcome};

/// A JSON object, read as Ollama reads one: null is absent, letter case is free, and unknown names are ignored.
#[derive(Debug, Default, Deserialize)]
#[serde(transparent)]
pub struct Fields(pub Map<String, Value>);

impl Fields {
    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Outcome<Option<T>> {
        let value = self.0.iter_mut().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.take());
        serde_json::from_value(value.unwrap_or_default())
            .map_err(|error| Failure::bad_request(format!("{name} is not valid: {error}")))
    }

    pub fn or_default<T: DeserializeOwned + Default>(&mut self, name: &str) -> Outcome<T> {
        Ok(self.take(name)?.unwrap_or_default())
    }

    /// `None` if it is empty, which is how Go's clients leave text out.
    pub fn text(&mut self, name: &str) -> Outcome<Option<String>> {
        Ok(self.take::<String>(name)?.filter(|text| !text.is_empty()))
    }

    pub fn required_text(&mut self, name: &str) -> Outcome<String> {
        self.text(name)?.ok_or_else(|| Failure::bad_request(format!("{name} is required")))
    }

    /// Fails if `name` asks for anything: it is for something that cannot be done.
    pub fn refuse(&mut self, name: &str, why: &str) -> Outcome<()> {
        let asks = match self.or_default(name)? {
            Value::Null => false,
            Value::Bool(asks) => asks,
            Value::Number(number) => number.as_f64() != Some(0.0),
            Value::String(text) => !text.is_empty(),
            Value::Array(items) => !items.is_empty(),
            Value::Object(fields) => !fields.is_empty(),
        };
        if asks { Err(Failure::bad_request(format!("{name} is not supported: {why}"))) } else { Ok(()) }
    }
}
