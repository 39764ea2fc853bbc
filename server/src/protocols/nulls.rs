//! Clients in typed languages write `null` for each keyword of a schema that is not set.

use serde_json::Value;

/// Keywords whose value is data, in which `null` means itself.
const DATA: [&str; 4] = ["const", "default", "enum", "examples"];
/// Keywords whose value has a schema for each name. A name may be that of a keyword.
const NAMING: [&str; 5] = ["properties", "patternProperties", "dependentSchemas", "$defs", "definitions"];

/// A schema, or a tool that has one, without the keywords that are `null`.
pub fn without_nulls(mut schema: Value) -> Value {
    remove(&mut schema);
    schema
}

fn remove(schema: &mut Value) {
    match schema {
        Value::Array(schemas) => schemas.iter_mut().for_each(remove),
        Value::Object(keywords) => keywords.retain(|keyword, value| {
            match value {
                Value::Null => return matches!(keyword.as_str(), "const" | "default"),
                _ if DATA.contains(&keyword.as_str()) => {}
                Value::Object(named) if NAMING.contains(&keyword.as_str()) => named.values_mut().for_each(remove),
                _ => remove(value),
            }
            true
        }),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn null_stays_where_it_is_a_value() {
        let given = json!({
            "required": null,
            "properties": { "default": { "enum": null, "default": null }, "b": { "enum": [null, { "c": null }] } },
            "anyOf": [{ "items": null, "const": null }],
        });
        let expected = json!({
            "properties": { "default": { "default": null }, "b": { "enum": [null, { "c": null }] } },
            "anyOf": [{ "const": null }],
        });
        assert_eq!(super::without_nulls(given), expected);
    }
}
