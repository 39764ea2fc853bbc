//! A JSON schema, to a constraint and an answer under it. A schema that is accepted must not fail in mid-answer.

#![no_main]

use std::sync::LazyLock;

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use onecopy::{Constraint, LogitMask};
use onecopy_fuzz::{Dice, MODEL, accepted, mutate, sow, words_in};
use serde_json::{Value, json};

const TOKENS: usize = 60;

static WORDS: LazyLock<Vec<String>> = LazyLock::new(|| words_in(&["engine/src/constraint", "fuzz/targets/schema.rs"]));

fuzz_target!(init: sow("schema", seeds()), |bytes: &[u8]| { run(bytes); });
fuzz_mutator!(|buffer: &mut [u8], size: usize, most: usize, seed: u32| {
    mutate(buffer, size, most, seed, |bytes, dice| onecopy_fuzz::json::change(bytes, dice, &WORDS))
});

fn run(bytes: &[u8]) -> Option<()> {
    let mut constraint = accepted(Constraint::json_schema(&MODEL, &serde_json::from_slice(bytes).ok()?))?;
    let (mut dice, mut written, tokenizer) = (Dice::new(bytes.len() as u64), Vec::new(), MODEL.tokenizer().unwrap());
    let has_ended = |written: &[u32]| written.last().is_some_and(|&token| tokenizer.is_end(token));
    while written.len() < TOKENS && !has_ended(&written) {
        let mut logits = vec![0.0; MODEL.vocabulary()];
        constraint.apply(&written, &mut logits).expect("an accepted schema is followed to the end");
        let allowed = Vec::from_iter((0..).zip(logits).filter_map(|(token, logit)| (logit == 0.0).then_some(token)));
        // Structure is what takes an answer further into its schema.
        let is_structure = |token: &u32| matches!(tokenizer.piece(*token), [byte] if b"\"[]{},:".contains(byte));
        let structure = Vec::from_iter(allowed.iter().copied().filter(is_structure));
        let choices = if structure.is_empty() || dice.one_in(3) { allowed } else { structure };
        written.push(dice.any(&choices));
    }
    if has_ended(&written) {
        let text = Vec::from_iter(written.iter().flat_map(|&token| tokenizer.piece(token)).copied());
        serde_json::from_slice::<serde::de::IgnoredAny>(&text).expect("a whole answer is JSON");
    }
    Some(())
}

fn seeds() -> impl Iterator<Item = Vec<u8>> {
    let node = json!({"$ref": "#/$defs/node"});
    let tagged = |tag: &str| json!({"type": "object", "properties": {"kind": {"const": tag}}, "required": ["kind"]});
    let fields =
        json!({"next": {"anyOf": [node, {"type": "null"}]}, "all": {"type": "array", "items": node, "maxItems": 3}});
    let schemas: [Value; 7] = [
        json!({"$ref": "#/$defs/node", "$defs": {"node": {"type": "object", "properties": fields, "required": ["all"]}}}),
        json!({"oneOf": [tagged("a"), tagged("b")], "minProperties": 1, "additionalProperties": {"enum": [1, "x", [2]]}}),
        json!({"allOf": [tagged("a"), {"patternProperties": {"^n[0-9]+$": {"type": ["boolean", "null"]}}}]}),
        json!({"type": "string", "pattern": r"^(a|\d{2,5})+\w*$", "minLength": 2, "maxLength": 40}),
        json!({"type": "number", "minimum": -2.5, "exclusiveMaximum": 1000, "multipleOf": 0.5}),
        json!({"type": "array", "prefixItems": [{"format": "date-time"}, {"format": "email"}], "minItems": 2, "items": false}),
        json!({"type": "integer", "exclusiveMinimum": 0, "maximum": 9007199254740991_u64}),
    ];
    schemas.into_iter().map(|schema| schema.to_string().into_bytes())
}
