//! The form that a user or a client wants an answer to have.

use serde_json::{Map, Value, json};

use crate::constraint::dialect::each_subschema;
use crate::{Constraint, Model, Result};

/// What an answer is held to.
#[derive(Debug, Clone)]
pub enum Form {
    /// JSON of this schema.
    Json(Value),
    /// Text of this grammar, in GBNF.
    Grammar(String),
}

impl Form {
    /// What Ollama's format `json` means.
    pub fn any_object() -> Self {
        Self::Json(json!({ "type": "object" }))
    }

    /// A mask for one answer of `model`.
    pub fn constraint(&self, model: &Model) -> Result<Constraint> {
        match self {
            Self::Json(schema) => Constraint::json_schema(model, &closed(schema.clone())),
            Self::Grammar(grammar) => Constraint::gbnf(model, grammar),
        }
    }
}

/// Lets an object that lists its properties have no others, unless it says so itself. Pydantic's and Zod's schemas leave
/// that open, and a small model then invents properties until its tokens run out.
fn closed(mut schema: Value) -> Value {
    let has_any = |keywords: &Map<_, _>, names: &[&str]| names.iter().any(|&name| keywords.contains_key(name));
    // Where one object's properties are spread over several schemas, closing each would leave nothing valid.
    let mut is_spread = false;
    each_subschema(&mut schema, &mut |keywords| {
        let adds_own =
            has_any(keywords, &["properties", "required"]) && has_any(keywords, &["anyOf", "oneOf", "allOf", "$ref"]);
        is_spread |= adds_own || keywords.get("allOf").and_then(Value::as_array).is_some_and(|all| all.len() > 1);
    });
    each_subschema(&mut schema, &mut |keywords| {
        let Some(listed) = keywords.get("properties").and_then(Value::as_object) else { return };
        let mut required = keywords.get("required").and_then(Value::as_array).into_iter().flatten();
        let is_whole = required.all(|name| name.as_str().is_some_and(|name| listed.contains_key(name)));
        if is_whole && !is_spread && !has_any(keywords, &["additionalProperties", "patternProperties", "minProperties"])
        {
            keywords.insert("additionalProperties".into(), false.into());
        }
    });
    schema
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn objects_are_closed_only_where_something_stays_valid() {
        let open = json!({ "properties": { "properties": { "const": { "properties": {} } } } });
        let shut = json!({ "properties": open["properties"], "additionalProperties": false });
        let around = |inner: &Value| json!({ "items": { "anyOf": [inner] }, "$defs": { "a": inner } });
        assert_eq!(closed(around(&open)), around(&shut));
        for schema in [
            json!({ "type": "object" }),
            json!({ "properties": {}, "additionalProperties": true }),
            json!({ "properties": {}, "required": ["a"] }),
            json!({ "allOf": [open, { "properties": { "b": {} } }] }),
            json!({ "properties": { "b": {} }, "oneOf": [open] }),
        ] {
            assert_eq!(closed(schema.clone()), schema);
        }
    }
}
