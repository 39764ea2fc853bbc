//! Large schemas. Each is followed to its end, or refused before it starts.

use std::ops::ControlFlow;
use std::sync::LazyLock;

use llguidance::Matcher;
use llguidance::api::TopLevelGrammar;
use serde_json::{Map, Value, json};

use super::Constraint;
use crate::synthetic::Shape;
use crate::testing::{self, END};
use crate::{LogitMask, Model, Options};

pub static MODEL: LazyLock<Model> = LazyLock::new(|| {
    let (file, options) =
        (testing::with_text(&Shape::small("llama")), Options { context: Some(64), ..Options::default() });
    Model::load(file, &options, |_| ControlFlow::Continue(())).unwrap()
});

fn numbered(count: usize, each: impl Fn(usize) -> Value) -> Map<String, Value> {
    (0..count).map(|number| (format!("n{number}"), each(number))).collect()
}

fn object(properties: impl Into<Value>) -> Value {
    json!({"type": "object", "properties": properties.into(), "additionalProperties": false})
}

fn reference(number: usize) -> Value {
    json!({"$ref": format!("#/$defs/n{number}"), "description": "A part"})
}

/// Each of `count` definitions is `link` of a reference to the next.
fn chain(count: usize, link: impl Fn(Value) -> Value) -> Value {
    let definition = |number| if number < count { link(reference(number + 1)) } else { json!({"type": "integer"}) };
    json!({"$ref": "#/$defs/n0", "$defs": numbered(count + 1, definition)})
}

/// Whether each byte of `text` is allowed in its turn, and then the end.
pub fn allows(mut constraint: Constraint, text: &str) -> bool {
    let tokens = Vec::from_iter(text.bytes().map(|byte| 3 + u32::from(byte)).chain([END]));
    (0..tokens.len()).all(|at| {
        let mut logits = vec![0.0; MODEL.vocabulary()];
        constraint.apply(&tokens[..at], &mut logits).unwrap();
        logits[tokens[at] as usize] == 0.0
    })
}

#[test]
fn schemas_within_the_limits_are_followed_to_the_end() {
    let integer = json!({"type": "integer"});
    let related = |number: usize| {
        let other = |step: usize| reference((number * step + 1) % 300);
        object(
            json!({"id": integer, "owner": {"anyOf": [other(1), {"type": "null"}]}, "items": {"type": "array", "items": other(7)}}),
        )
    };
    let variant = |number: usize| {
        let properties = json!({"wide": object(json!({"a": integer})), "kind": {"const": number}});
        json!({"type": "object", "properties": properties, "required": ["wide", "kind"], "additionalProperties": false})
    };
    let country = json!({"type": "string", "enum": Vec::from_iter(numbered(250, |_| Value::Null).keys())});
    let tagged = |number: usize| {
        let properties = json!({"kind": {"const": number.to_string()}, "from": country, "to": country});
        json!({"type": "object", "properties": properties, "required": ["kind"], "additionalProperties": false})
    };
    let part = |name: &str| json!({"type": "object", "properties": {name: {"enum": Vec::from_iter(0..50)}}});
    let email =
        r"^(?:[A-Za-z0-9_'+\-]+\.)*[A-Za-z0-9_'+\-]*[A-Za-z0-9_+-]@(?:[A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$";
    for (schema, text) in [
        (chain(4000, |next| object(json!({"x": next}))), r#"{"x":{"x":{}}}"#),
        (chain(9000, |next| next), "7"),
        (json!({"$ref": "#/$defs/n0", "$defs": numbered(300, related)}), r#"{"id":1,"owner":{"items":[{"id":2}]}}"#),
        (object(json!({"a": object(numbered(1000, |_| integer.clone()))})), r#"{"a":{"n0":1,"n500":2,"n999":3}}"#),
        (
            json!({"type": "array", "items": {"anyOf": Vec::from_iter((0..1000).map(variant))}}),
            r#"[{"wide":{"a":1},"kind":999}]"#,
        ),
        (json!({"type": "string", "enum": Vec::from_iter(numbered(10_000, |_| Value::Null).keys())}), r#""n9999""#),
        (json!({"type": "integer", "multipleOf": 1_000_000}), "3000000"),
        (json!({"allOf": [part("a"), part("b")]}), r#"{"a":1,"b":49}"#),
        (json!({"type": "string", "pattern": email}), r#""a.b@c.org""#),
        (json!({"type": "string", "pattern": r"^[\p{L} ]{1,200}$"}), r#""é a""#),
        (json!({"type": "string", "pattern": "^.{1,65535}$"}), r#""a""#),
        (json!({"type": "string", "pattern": r"[a-z0-9.%+-]{1,64}@[a-z0-9.-]{1,253}\.[a-z]{2,63}"}), r#""a@b.org""#),
        (json!({"oneOf": Vec::from_iter((0..30).map(tagged))}), r#"{"kind":"29","from":"n1","to":"n249"}"#),
    ] {
        let constraint = Constraint::json_schema(&MODEL, &schema).unwrap_or_else(|error| panic!("{text}: {error}"));
        assert!(allows(constraint.clone(), text) && !allows(constraint, &format!("{text}]")), "{text}");
    }
}

#[test]
fn schemas_past_a_limit_are_refused_by_its_name() {
    let any_of = |count: usize| json!({"anyOf": Vec::from_iter((0..count).map(|least| json!({"minLength": least})))});
    let mut doubling = chain(40, |next| json!({"properties": {"a": next, "b": next}}));
    doubling["allOf"] = json!([reference(0)]);
    for (schema, limit) in [
        (json!({"description": "x".repeat(1 << 20)}), "1048576 bytes"),
        ((0..101).fold(json!({}), |inner, _| json!({"items": inner})), "100 levels"),
        (chain(10_000, |next| next), "10000 subschemas"),
        (object(numbered(1001, |_| json!({}))), "1000 properties"),
        (json!({"multipleOf": 16_777_215}), "5 significant digits"),
        (any_of(1001), "1000 schemas in one anyOf"),
        (json!({"allOf": vec![any_of(10); 8]}), "multiplied out"),
        (
            json!({"items": [{"allOf": doubling["allOf"], "$ref": "#/$defs/n0"}], "$defs": doubling["$defs"]}),
            "multiplied out",
        ),
        (doubling, "multiplied out"),
        (json!({"properties": {"x".repeat(900_000): {}}, "allOf": [any_of(100)]}), "multiplied out"),
        (json!({"properties": numbered(1000, |_| json!({})), "minProperties": 1}), "multiplied out"),
        (json!({"anyOf": vec![json!({"items": {"$ref": "#"}}); 300]}), "multiplied out"),
        (
            json!({"$defs": {"n0": {"anyOf": [reference(1)]}, "n1": reference(0)}, "items": reference(0)}),
            "never reaches",
        ),
        (json!({"patternProperties": numbered(800, |_| json!({}))}), "multiplied out"),
        (json!({"properties": {"a": {"$ref": "#", "type": "object"}}}), "circle of references"),
        (
            json!({"anyOf": Vec::from_iter(('a'..'u').map(|one| json!({"pattern": format!("{one}.{{4}}#$")})))}),
            "too complex",
        ),
    ] {
        let outcome = format!("{:?}", Constraint::json_schema(&MODEL, &schema));
        assert!(outcome.contains(limit), "{:.200}: {outcome}", schema.to_string());
    }
}

#[test]
fn a_constraint_goes_on_from_a_text_that_it_allows() {
    let fresh = Constraint::json_schema(&MODEL, &object(json!({"age": {"type": "integer"}}))).unwrap();
    assert!(allows(fresh.after(r#"{"ag"#).unwrap(), r#"e": 3}"#) && allows(fresh.after("{}").unwrap(), ""));
    assert!(
        !allows(fresh.after("{").unwrap(), "{}") && fresh.after(r#"{"name"#).is_none() && fresh.after("{}{").is_none()
    );
}

/// Each letter leads to states that no earlier one has met, and the lexer is given room for only a few hundred.
#[test]
fn a_lexer_that_fills_up_does_not_end_the_answer() {
    let mut factory = super::factory(&MODEL).unwrap();
    factory.limits_mut().max_lexer_states = 500;
    let parser = factory.create_parser(TopLevelGrammar::from_regex("[ab]*a[ab]{40}")).unwrap();
    let text = String::from_iter((1..260_u32).map(|at| if (at * at / 7).count_ones() % 2 == 0 { 'a' } else { 'b' }));
    assert!(allows(Constraint::starting_at(Matcher::new(Ok(parser))), &(text + &"a".repeat(41))));
}

/// Each line has a schema as the package writes it, and a value that the package accepts.
#[test]
fn the_schemas_of_pydantic_and_zod_allow_what_those_accept() {
    let mut wrong = Vec::new();
    for line in include_str!("recorded/schemas.jsonl").lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        let (name, text) = (&case["name"], case["valid"].to_string());
        match Constraint::json_schema(&MODEL, &case["schema"]) {
            Ok(constraint) => wrong.extend((!allows(constraint, &text)).then(|| format!("{name} forbids {text}"))),
            Err(error) => wrong.push(format!("{name}: {error}")),
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn what_can_be_enforced_still_is_beside_what_cannot() {
    let string = |pattern: &str| json!({"type": "string", "pattern": pattern});
    let keyed = |names: Value| {
        let values = json!({"anyOf": [{"type": "integer"}, {"$ref": "#", "deprecated": true}]});
        json!({"type": "object", "propertyNames": names, "additionalProperties": values, "$defs": {"n0": {"enum": ["a"]}}})
    };
    let by_pattern = |patterns: &[&str]| {
        let patterns = Map::from_iter(patterns.iter().map(|&pattern| (pattern.into(), json!({"type": "integer"}))));
        json!({"type": "object", "patternProperties": patterns, "additionalProperties": false})
    };
    let overlapping = by_pattern(&["^a", "b$"]);
    for (schema, allowed, forbidden) in [
        (overlapping.clone(), r#"{"ab":1}"#, r#"{"ab":true}"#),
        (json!({"allOf": [by_pattern(&["^a"]), by_pattern(&["b$"])]}), r#"{"ab":1}"#, r#"{"ab":true}"#),
        (object(json!({"x": overlapping, "y": by_pattern(&["^c"])})), r#"{"y":{"c":1}}"#, r#"{"y":{"a":1}}"#),
        (object(json!({"x": overlapping, "y": by_pattern(&["c", "d"])})), r#"{"y":{"cd":1}}"#, r#"{"y":{"c":""}}"#),
        (json!({"type": "number", "exclusiveMinimum": 1e-300}), "0.001", "0"),
        (json!({"type": "number", "minimum": 5e-324, "maximum": 1}), "1", "0"),
        (json!({"type": "number", "maximum": -1e-300}), "-0.5", "0"),
        (json!({"type": "number", "minimum": -1e-300, "exclusiveMaximum": 1e-300}), "0", "0.001"),
        (json!({"type": "number", "minimum": 1.2345678901234567e-40}), "0.001", "-1"),
        (string(r"^[\uD800-\uDBFF][\uDC00-\uDFFF]$"), r#""😀""#, r#""a""#),
        (string(r"^a\ud83d\ude00$"), r#""a😀""#, r#""ab""#),
        (string(r"^[b-\uDBFF\uDC00-\uFFFD]+$"), r#""é😀！""#, r#""a""#),
        (string(r"^[^\uD800-\uDFFF][^a\uD800]$"), r#""ab""#, r#""aa""#),
        (string(r"^(?=a)*a(?!b)?c(?=d){0,2}?\b+$"), r#""ac""#, r#""c""#),
        (string(r"^a{,3}b{,}$"), r#""aaabb""#, r#""aaaa""#),
        (string(r"^a{1x}{}$"), r#""a{1x}{}""#, r#""a""#),
        (json!({"type": "array", "items": {"type": "integer"}, "uniqueItems": true}), "[1,1]", "[true]"),
        (json!({"type": "string", "format": "path", "maxLength": 2}), r#""ab""#, r#""abc""#),
        (json!({"type": "integer", "minimum": 0, "maximum": 1e30, "if": {}, "not": {"const": 1}}), "1", "-1"),
        (json!({"anyOf": [{"not": {}}, {"type": "string"}]}), r#""a""#, "1"),
        (json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "1", "null"),
        (json!({"type": "string", "format": "time", "pattern": r"^\d\d:\d\d$"}), r#""10:30""#, r#""10""#),
        (string(r"^(?!\.)(?=.*(a|[)]))[\w-.]{2}(?<!\.)\b$"), r#""a-""#, r#""a-b""#),
        (string(r"^(?<x>a)\1\k<x>;[[:digit:][]{$"), r#""aaa;[{""#, r#""aaa;a{""#),
        (string(r"^[^]a][^]\Z"), r#""ba""#, r#""ab""#),
        (keyed(reference(0)), r#"{"a":{"a":1}}"#, r#"{"a":{"b":1}}"#),
        (keyed(json!({"const": "a"})), r#"{"a":1}"#, r#"{"a":true}"#),
        (keyed(json!({"pattern": "^x(?!y)"})), r#"{"xa":{"x":1}}"#, r#"{"a":1}"#),
    ] {
        let constraint = Constraint::json_schema(&MODEL, &schema).unwrap_or_else(|error| panic!("{schema}: {error}"));
        assert!(allows(constraint.clone(), allowed) && !allows(constraint, forbidden), "{schema}");
    }
}
