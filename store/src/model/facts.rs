//! What a header says of its model, as listings show it.

use std::collections::BTreeMap;

use onecopy_loader::gguf::{Header, Value};
use serde_json::json;

/// Longer arrays are vocabularies, of which only the length is shown.
const LONGEST_ARRAY: usize = 256;

/// llama.cpp's recipes, by `general.file_type`.
#[rustfmt::skip]
const RECIPES: &[(u32, &str)] = &[
    (0, "F32"), (1, "F16"), (2, "Q4_0"), (3, "Q4_1"), (7, "Q8_0"), (8, "Q5_0"), (9, "Q5_1"), (10, "Q2_K"),
    (11, "Q3_K_S"), (12, "Q3_K_M"), (13, "Q3_K_L"), (14, "Q4_K_S"), (15, "Q4_K_M"), (16, "Q5_K_S"), (17, "Q5_K_M"),
    (18, "Q6_K"), (19, "IQ2_XXS"), (20, "IQ2_XS"), (21, "Q2_K_S"), (22, "IQ3_XS"), (23, "IQ3_XXS"), (24, "IQ1_S"),
    (25, "IQ4_NL"), (26, "IQ3_S"), (27, "IQ3_M"), (28, "IQ2_S"), (29, "IQ2_M"), (30, "IQ4_XS"), (31, "IQ1_M"),
    (32, "BF16"), (36, "TQ1_0"), (37, "TQ2_0"), (38, "MXFP4_MOE"),
];

/// The architecture that the file names, such as `llama`.
pub fn family(header: &Header) -> Option<&str> {
    header.metadata().get("general.architecture").ok()?
}

/// The value of one of the keys that begin with the model's family, such as `context_length`.
pub fn family_number(header: &Header, key: &str) -> Option<usize> {
    header.metadata().get::<u32>(&format!("{}.{key}", family(header)?)).ok()?.map(|number| number as usize)
}

/// The recipe that the file names, or else the type that has most of its bytes.
pub fn quant(header: &Header) -> Option<String> {
    let number = header.metadata().get::<u32>("general.file_type").ok().flatten();
    if let Some((_, name)) = RECIPES.iter().find(|(known, _)| Some(*known) == number) {
        return Some((*name).to_owned());
    }
    let mut bytes = BTreeMap::new();
    header.tensors().iter().for_each(|tensor| *bytes.entry(tensor.kind).or_insert(0) += tensor.bytes);
    bytes.into_iter().max_by_key(|&(_, bytes)| bytes).map(|(kind, _)| kind.to_string())
}

/// A metadata value as JSON. A long array becomes an object with its `length`.
pub fn to_json(value: &Value) -> serde_json::Value {
    match value {
        Value::String(text) => json!(text),
        Value::Bool(truth) => json!(truth),
        // Through its shortest decimal, so that 1e-5 does not become 9.999999747378752e-6.
        Value::F32(number) => json!(number.to_string().parse::<f64>().ok()),
        Value::F64(number) => json!(number),
        Value::Array(array) if array.values.len() > LONGEST_ARRAY => json!({ "length": array.values.len() }),
        Value::Array(array) => array.values.iter().map(to_json).collect(),
        whole => json!(whole.as_integer()),
    }
}

/// A number of weights as Ollama rounds it: `3.2B`.
pub fn rounded(count: u64) -> String {
    let units = [(1_000_000_000, "B", 1), (1_000_000, "M", 2), (1000, "K", 0)];
    let Some((unit, letter, decimals)) = units.into_iter().find(|(unit, ..)| count >= *unit) else {
        return count.to_string();
    };
    let decimals = if count.is_multiple_of(unit) { 0 } else { decimals };
    format!("{:.decimals$}{letter}", count as f64 / unit as f64)
}

#[cfg(test)]
mod tests {
    /// The first three are what `ollama show` prints for llama3.2, qwen2.5:0.5b and smollm2:135m.
    #[test]
    fn parameters_are_rounded_as_in_ollama() {
        for (count, expected) in [
            (3_212_749_888, "3.2B"),
            (494_032_768, "494.03M"),
            (134_515_008, "134.52M"),
            (2_000_000_000, "2B"),
            (260_032, "260K"),
            (999, "999"),
        ] {
            assert_eq!(super::rounded(count), expected);
        }
    }
}
