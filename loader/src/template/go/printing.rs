//! Values as Go prints them, and as its `json.Marshal` writes them.

use gotmpl::Value;

use super::data::{JSON, string};

/// What is printed for `value`. Ollama's tools, parameters and arguments print as JSON, and so does any other map here.
pub fn shown(value: &Value) -> Value {
    match value {
        Value::Map(_) => string(&json(value)),
        Value::List(items) if items.iter().any(|item| item.field(JSON).is_some()) => string(&json(value)),
        Value::List(items) => {
            string(&format!("[{}]", Vec::from_iter(items.iter().map(|item| shown(item).to_string())).join(" ")))
        }
        _ => value.clone(),
    }
}

pub fn json(value: &Value) -> String {
    match value {
        Value::Map(_) if let Some(Value::Function(write)) = value.field(JSON) => {
            write(&[]).map(|json| json.to_string()).unwrap_or_default()
        }
        Value::Map(fields) => object(fields.iter().map(|(key, value)| (&**key, json(value)))),
        Value::List(items) => format!("[{}]", Vec::from_iter(items.iter().map(json)).join(",")),
        Value::String(text) => quoted(text),
        Value::Float(number) if *number != 0.0 && number.abs() < 1e-6 => format!("{number:e}"),
        Value::Float(number) if number.abs() >= 1e21 => format!("{number:e}").replace('e', "e+"),
        Value::Nil => "null".to_owned(),
        _ => value.to_string(),
    }
}

/// Each field comes with its value's JSON.
pub fn object<'a>(fields: impl Iterator<Item = (&'a str, String)>) -> String {
    format!("{{{}}}", Vec::from_iter(fields.map(|(key, json)| format!("{}:{json}", quoted(key)))).join(","))
}

/// Go escapes what HTML and JavaScript would misread.
fn quoted(text: &str) -> String {
    let mut json = String::new();
    for character in serde_json::Value::from(text).to_string().chars() {
        match character {
            '<' | '>' | '&' | '\u{2028}' | '\u{2029}' => json += &format!("\\u{:04x}", u32::from(character)),
            _ => json.push(character),
        }
    }
    json
}
